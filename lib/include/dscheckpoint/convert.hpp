// Getting weights and states out: into other formats, other dtypes, and averages.
//
// Both functions stream, in bounded memory, and check all that they read. Sources and destinations
// may be in buckets. docs/converting.md describes the formats and their limits.
#pragma once

#include "dscheckpoint/files.hpp"

namespace dscheckpoint {

enum class Layout {
  // A destination that ends in .safetensors or .npz gets the tensors. One that ends in .pt, .pth or
  // .bin becomes a torch file with the whole state, and any other a checkpoint with it.
  by_name,
  // What the framework would have written, had its adapter not saved the source: a folder, or for
  // Lightning one file. No option may change the values.
  native,
  // A folder for Hugging Face's from_pretrained: the model's weights, its config and its tokenizer.
  pretrained,
};

// Takes "bf16", "f16" or "f32", or torch's names for those. Throws ErrorKind::usage for any other.
DType cast_dtype(std::string_view name);

struct ConvertOptions {
  ExportOptions output;
  bool skip_unknown = false; // as in SaveOptions
  // For a source that is a run's folder: a step's number, "best", or "latest", which is the
  // default.
  std::string step = {};
  // BF16, F16 or F32, to which the floating-point tensors are rounded as torch rounds them. A value
  // that is too large for it is an error.
  std::optional<DType> dtype = std::nullopt;
  Layout layout = Layout::by_name;
  // For Layout::pretrained: a folder whose config and tokenizer are taken before the source's own.
  std::filesystem::path config_from = {};
};

// `source` is anything that inspect() takes, a run's folder, or a folder of DeepSpeed's, whose
// partitions are then merged into fp32 weights.
ExportResult convert(const std::filesystem::path& source, const std::filesystem::path& destination,
                     const ConvertOptions& options = {});

struct AverageOptions {
  ConvertOptions conversion;
  // One for each source, or none for equal ones. They are divided by their sum.
  std::vector<double> weights = {};
  // If it is not 0, the one source is a run, and so many of its steps are averaged, the oldest
  // first. The last of them is the one that `conversion.step` names.
  std::uint64_t last = 0;
};

// Like convert() of the last source, but each floating-point tensor is the mean over all sources,
// which is computed in double precision. Throws ErrorKind::usage if their names or shapes differ.
ExportResult average(const std::vector<std::filesystem::path>& sources,
                     const std::filesystem::path& destination, const AverageOptions& options = {});

} // namespace dscheckpoint
