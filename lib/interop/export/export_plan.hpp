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
  // Of a zip file: its entries, and the bytes that each has before its tensor, if it has one.
  bool is_zip = false;
  std::vector<zip::Entry> entries;
  std::vector<std::string> entry_headers;

  // Appends an entry, whose content starts at a multiple of `alignment`.
  void add_entry(std::string name, std::string start, const TensorInfo* tensor,
                 std::uint64_t alignment = 1);
  void end_zip(); // after the last entry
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

// Refuses a prefix that no tensor has, and two tensors that would have one name.
std::vector<std::string_view> stripped_names(std::vector<std::string_view> names,
                                             std::string_view prefix);

// The selected tensors as the .npz or safetensors file `name`, or as its shards and their index.
ExportPlan plan_merged(const Manifest& manifest, const std::string& name,
                       const ExportOptions& options);
ExportPlan plan_folder(const Manifest& manifest, const ExportOptions& options,
                       std::string_view loose_name);

} // namespace dscheckpoint::interop
