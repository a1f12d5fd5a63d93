// Making sure that what was read from a Source can be trusted.
#pragma once

#include "dscheckpoint/save.hpp"

#include <unordered_set>

namespace dscheckpoint::checkpoint {

// Calls check_unchanged() once on each distinct source, and so throws if a source has changed.
class SourceCheck {
public:
  void operator()(const Data& data) {
    if (checked_.insert(data.source()).second) data.source()->check_unchanged();
  }

private:
  std::unordered_set<const Source*> checked_{nullptr};
};

// Throws if any source has changed. Call it after the last read of `contents`, and before trusting
// the bytes read. A source that has a CRC reads its remaining bytes now.
inline void check_sources_unchanged(const Contents& contents) {
  SourceCheck check;
  for (const TensorData& tensor : contents.tensors) check(tensor.data);
  for (const FileData& file : contents.files) check(file.data);
}

} // namespace dscheckpoint::checkpoint
