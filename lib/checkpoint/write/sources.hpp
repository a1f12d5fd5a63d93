// Making sure that what was read from a Source can be trusted.
#pragma once

#include "dscheckpoint/save.hpp"

#include <unordered_set>

namespace dscheckpoint::checkpoint {

// Asks each source once whether it has changed, which throws if it has.
class SourceCheck {
public:
  void operator()(const Data& data) {
    if (checked_.insert(data.source()).second) data.source()->check_unchanged();
  }

private:
  std::unordered_set<const Source*> checked_{nullptr};
};

// Call it after the last read of the contents, and before trusting any. A source that has a CRC
// reads the rest of its bytes now.
inline void check_sources_unchanged(const Contents& contents) {
  SourceCheck check;
  for (const TensorData& tensor : contents.tensors) check(tensor.data);
  for (const FileData& file : contents.files) check(file.data);
}

} // namespace dscheckpoint::checkpoint
