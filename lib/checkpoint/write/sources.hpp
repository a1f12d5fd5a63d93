// Making sure that what was read from a Source can be trusted.
#pragma once

#include "aio/context.hpp"
#include "dscheckpoint/save.hpp"

#include <unordered_set>

namespace dscheckpoint::checkpoint {

// Calls check_unchanged() once on each distinct source, and so throws if a source has changed.
class SourceCheck {
public:
  void operator()(const Data& data) {
    if (!checked_.insert(data.source()).second) return;
    data.source()->check_unchanged();
    if (!fallback_) fallback_ = data.source()->fallback();
  }

  // The first fallback that any of those sources has reported.
  [[nodiscard]] const std::optional<std::string>& fallback() const { return fallback_; }

private:
  std::unordered_set<const Source*> checked_{nullptr};
  std::optional<std::string> fallback_;
};

// Throws if any source has changed. Call it after the last read of `contents`, and before trusting
// the bytes read. A source that has a CRC reads its remaining bytes now.
inline void check_sources_unchanged(aio::Context& context, const Contents& contents) {
  SourceCheck check;
  for (const TensorData& tensor : contents.tensors) check(tensor.data);
  for (const FileData& file : contents.files) check(file.data);
  if (check.fallback()) context.note_fallback(*check.fallback());
}

} // namespace dscheckpoint::checkpoint
