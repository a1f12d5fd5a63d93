// Between checkpoints and the files that models are published as.
#pragma once

#include "dscheckpoint/reader.hpp"
#include "dscheckpoint/save.hpp"

namespace dscheckpoint {

// Saves safetensors files, sharded sets named by their index, folders and any other files,
// streaming them. Torch, .npz and .npy files named in `sources` become tensors and state: see
// docs/conversion.md. A source that changes meanwhile is an error. docs/cli.md gives the naming
// rules. A checkpoint among the sources is verified, and stored as plain files.
//
// With `options.group` the ranks make one checkpoint of all their sources. A rank may give none. A
// stored path or a tensor name that two ranks give fails the save on all, as does a source that one
// cannot read. Converted files always become members of one dictionary, under their names.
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
};

// Writes a checkpoint's tensors to one file if `destination` ends in .safetensors or .npz, and else
// its saved files, byte for byte, to a folder. The output is synced. An exception leaves none of
// it, or all of it if only the last sync failed.
ExportResult export_files(const std::filesystem::path& checkpoint,
                          const std::filesystem::path& destination,
                          const ExportOptions& options = {});

} // namespace dscheckpoint
