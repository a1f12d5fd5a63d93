// From the paths that a user names to the files to save, each with the path to store it under.
#pragma once

#include "interop/safetensors.hpp"
#include "interop/source_file.hpp"

namespace dscheckpoint::interop {

struct SourceTree {
  std::map<std::string, std::shared_ptr<SourceFile>> files; // by stored path
  std::vector<std::string> empty_directories;
  // For each shard index, by stored path: its tensors, and the stored paths of their shards.
  std::map<std::string, safetensors::WeightMap> indexes;
};

inline constexpr std::string_view download_advice = "Download or export the file again";

// Follows symbolic links. Leaves out `checkpoint`, the destination, if it lies in a source folder.
SourceTree collect_sources(OpenFiles& files, const std::vector<aio::Path>& sources,
                           const aio::Path& checkpoint);

} // namespace dscheckpoint::interop
