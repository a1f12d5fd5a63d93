// From the paths that a user names to the files to save, each with the path to store it under.
#pragma once

#include "interop/foreign.hpp"
#include "interop/region.hpp"
#include "interop/safetensors/safetensors.hpp"

namespace dscheckpoint::interop {

// A file that was named as a source, and becomes tensors and state.
struct Conversion {
  std::string name; // the path that it would have been stored under
  ForeignKind kind;
  std::shared_ptr<SourceFile> file;
  // Of an index of torch files: what it says, and the shards by the names that it gives them.
  safetensors::WeightMap weights = {};
  std::map<std::string, std::shared_ptr<SourceFile>> shards = {};
};

struct SourceTree {
  std::vector<Conversion> conversions;
  std::map<std::string, std::shared_ptr<SourceFile>> files; // by stored path
  std::vector<std::string> empty_directories;
  // For each shard index, by stored path: its tensors, and the stored paths of their shards.
  std::map<std::string, safetensors::WeightMap> indexes;
};

inline constexpr std::string_view download_advice = "Download or export the file again";
inline constexpr std::string_view index_advice = "Download the index and its shards again";

// macOS leaves a "._" companion beside each file that it copies to another file system.
inline bool is_companion_name(std::string_view file_name) { return file_name.starts_with("._"); }
bool is_torch_index_name(std::string_view file_name); // pytorch_model.bin.index.json
bool starts_as_safetensors(std::string_view start);
std::optional<ForeignKind> recognise_foreign(const Region& file, std::string_view file_name);

struct TensorFile {
  safetensors::Header header;
  std::uint64_t data_offset = 0;
};
TensorFile read_tensor_file(const Region& file);
safetensors::WeightMap read_index(const Region& file);
// Throws ErrorKind::damaged if the shard is missing.
aio::FileStatus shard_status(aio::Context& context, const aio::Path& index,
                             const std::string& shard);

// Follows symbolic links. Leaves out `checkpoint`, the destination, if it lies in a source folder.
// It is empty if there is none.
SourceTree collect_sources(OpenFiles& files, const std::vector<aio::Path>& paths,
                           const aio::Path& checkpoint);

} // namespace dscheckpoint::interop
