// The small files that the adapters leave under a framework's own file names, such as optimizer.pt.
// The real contents are in the state of the checkpoint around them.
#pragma once

#include "dscheckpoint/manifest.hpp"

#include <array>
#include <string_view>

namespace dscheckpoint::format {

// Stored checkpoints hold these texts, so they cannot change.
inline constexpr std::string_view placeholder_text =
    "This file's contents are in the dscheckpoint checkpoint around it.\n"
    "To get the real file, run: dscheckpoint convert --native CHECKPOINT NEW_FOLDER\n";
// Older checkpoints have only the first line.
inline constexpr std::array placeholder_texts{
    placeholder_text, placeholder_text.substr(0, placeholder_text.find('\n') + 1)};

constexpr bool has_placeholder_size(std::uint64_t size_bytes) {
  return size_bytes == placeholder_texts[0].size() || size_bytes == placeholder_texts[1].size();
}

inline bool may_be_placeholder(const FileInfo& file) {
  return file.sealed && file.tensors.empty() && has_placeholder_size(file.size_bytes);
}

} // namespace dscheckpoint::format
