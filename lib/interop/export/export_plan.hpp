// Which files an export writes, and what goes where in each. No I/O.
#pragma once

#include "dscheckpoint/files.hpp"
#include "interop/zip/zip.hpp"

namespace dscheckpoint::interop {

inline constexpr std::string_view default_loose_name = "model.safetensors";

// Either a saved file, or a new one made of a header and tensors.
struct OutputFile {
  std::string path;
  std::uint64_t size_bytes = 0;
  const FileInfo* saved = nullptr;
  std::string header;
  std::vector<std::pair<const TensorInfo*, std::uint64_t>> tensors; // with their offsets
  // Of a .npz file: each tensor's entry, and the bytes that precede the tensor in it.
  std::vector<zip::Entry> entries;
  std::vector<std::string> entry_headers;
};

struct NamedTensor {
  std::string name;
  const TensorInfo* tensor;
};

struct ExportPlan {
  std::vector<OutputFile> files;
  std::vector<std::string> directories;
  std::vector<std::string> warnings;
};

// The selected tensors as the .npz or safetensors file `name`, or as its shards and their index.
ExportPlan plan_merged(const Manifest& manifest, const std::string& name,
                       const ExportOptions& options);
ExportPlan plan_folder(const Manifest& manifest, const ExportOptions& options,
                       std::string_view loose_name);

} // namespace dscheckpoint::interop
