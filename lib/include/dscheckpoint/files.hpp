// Converting between checkpoints and ordinary model files, such as safetensors.
#pragma once

#include "dscheckpoint/reader.hpp"
#include "dscheckpoint/save.hpp"

namespace dscheckpoint {

// Streams `sources` into a checkpoint: safetensors files, sharded sets named by their index,
// folders and any other files. Torch, .npz and .npy files named in `sources` become tensors and
// state. A source that changes during the save is an error. docs/cli.md describes conversion and
// gives the naming rules. A checkpoint among the sources is verified, and stored as plain files.
//
// With `options.group`, the ranks make one checkpoint of all their sources, and a rank may give
// none. The save fails on every rank if two ranks give the same stored path or tensor name, or if a
// rank cannot read a source. In a group, converted files always become members of one dictionary,
// under their names.
SaveResult save_files(const std::vector<std::filesystem::path>& sources,
                      const std::filesystem::path& checkpoint, const SaveOptions& options = {},
                      const Metadata& metadata = {});

struct ExportOptions {
  IoOptions io;
  bool overwrite = false;
  std::vector<std::string> only;         // globs, each of which must match; empty means everything
  std::string strip_prefix;              // removed from the tensor names that start with it
  std::uint64_t max_file_size_bytes = 0; // split the tensors over files with an index; 0: never
};

struct ExportResult {
  std::uint64_t tensor_count = 0;
  std::uint64_t file_count = 0;
  std::uint64_t size_bytes = 0;
  Statistics statistics;
  std::vector<std::filesystem::path> sources; // of convert() and average(); for a run, its steps
};

// If `destination` ends in .safetensors or .npz, writes the checkpoint's tensors to that file.
// Otherwise writes the checkpoint's saved files, byte for byte, to that folder. The output is
// synced. An exception leaves no output, or the complete output if only the last sync failed. In a
// bucket, only a single file is atomic: see docs/guarantees.md.
ExportResult export_files(const std::filesystem::path& checkpoint,
                          const std::filesystem::path& destination,
                          const ExportOptions& options = {});

} // namespace dscheckpoint
