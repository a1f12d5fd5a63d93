// Which files an export writes, and what goes where in each. No I/O.
#pragma once

#include "dscheckpoint/files.hpp"

namespace dscheckpoint::interop {

// Either a saved file, or a new one made of a header and tensors.
struct OutputFile {
  std::string path;
  std::uint64_t size_bytes = 0;
  const FileInfo* saved = nullptr;
  std::string header;
  std::vector<std::pair<const TensorInfo*, std::uint64_t>> tensors; // with their offsets
};

struct ExportPlan {
  std::vector<OutputFile> files;
  std::vector<std::string> directories;
};

// The selected tensors as the safetensors file `name`, or as its shards and their index.
ExportPlan plan_merged(const Manifest& manifest, const std::string& name,
                       const ExportOptions& options);
ExportPlan plan_folder(const Manifest& manifest, const ExportOptions& options,
                       std::string_view loose_name);

} // namespace dscheckpoint::interop
