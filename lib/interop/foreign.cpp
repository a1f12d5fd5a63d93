// Telling other programs' files apart.
#include "interop/foreign.hpp"

#include "base/text.hpp"
#include "interop/check/bad_download.hpp"
#include "interop/check/file_scan.hpp"
#include "interop/gguf/gguf.hpp"
#include "interop/import/source_tree.hpp"
#include "interop/numpy/npy.hpp"
#include "interop/torch/container.hpp"

#include <algorithm>

namespace dscheckpoint::interop {
namespace {

using Words = std::initializer_list<std::string_view>;

bool ends_with_any(std::string_view value, Words endings) {
  return std::ranges::any_of(endings, [&](auto ending) { return value.ends_with(ending); });
}

bool starts_with_any(std::string_view value, Words openings) {
  return std::ranges::any_of(openings, [&](auto opening) { return value.starts_with(opening); });
}

bool mentions(std::string_view value, std::string_view part) {
  return value.find(part) != std::string_view::npos;
}

bool has_torch_name(std::string_view name) {
  return ends_with_any(name, {".pt", ".pth", ".bin", ".ckpt", ".pt.tar", ".pth.tar"});
}

// The .bin files that Hugging Face's libraries write with torch.save.
bool has_known_bin_name(std::string_view name) {
  return name.ends_with(".bin") &&
         (mentions(name, "pytorch_model") ||
          starts_with_any(name, {"adapter_model.", "training_args.", "optimizer.", "scheduler."}));
}

// torch's writer pads each local header with an extra field "FB", and it puts data.pkl first.
bool starts_as_torch(std::string_view start) {
  const std::string_view name = zip::first_name(start);
  return name.ends_with("/data.pkl") ||
         (mentions(name, "/") && start.substr(zip::local_fixed_bytes + name.size(), 2) == "FB");
}

bool starts_as_plain_pickle(std::string_view start) {
  return starts_with_any(start, {"\x80\x02", "\x80\x03", "\x80\x04", "\x80\x05"});
}

// Sound files of other formats, to which people give torch's names.
std::string_view other_format(std::string_view start) {
  constexpr std::size_t tar_magic_offset = 257;
  if (starts_as_plain_pickle(start)) return "pickle";
  if (start.starts_with("\x1f\x8b")) return "gzip";
  if (start.starts_with("\x28\xb5\x2f\xfd")) return "zstd";
  if (start.starts_with("\x89HDF")) return "hdf5";
  if (starts_with_any(start, {"lmgg", "fmgg", "tjgg"})) return "ggml";
  const bool is_tar =
      start.size() > tar_magic_offset && start.substr(tar_magic_offset).starts_with("ustar");
  return is_tar ? "tar" : "";
}

std::string_view format_by_name(std::string_view name) {
  for (const std::string_view extension :
       {".onnx", ".keras", ".tflite", ".msgpack", ".nemo", ".pdparams", ".joblib", ".mlmodel"}) {
    if (name.ends_with(extension)) return extension.substr(1);
  }
  if (ends_with_any(name, {".h5", ".hdf5"})) return "hdf5";
  if (ends_with_any(name, {".pkl", ".pickle"})) return "pickle";
  if (ends_with_any(name, {".onnx_data", ".onnx.data"})) return "onnx";
  const bool is_tensorflow = name == "saved_model.pb" || mentions(name, ".data-0");
  return is_tensorflow ? "tensorflow" : "";
}

bool is_plain_text(std::string_view start) {
  return std::ranges::all_of(start, [](char letter) {
    return (letter & 0xE0) != 0 || letter == '\n' || letter == '\r' || letter == '\t';
  });
}

// For a file with a torch name that does not start as a torch file does. Other programs share those
// extensions. A .ckpt counts as a damaged torch file only if it holds nothing, zeros, a Git LFS
// pointer, an HTML page or a truncated zip. A .pt, a .tar or a .bin of a known name counts unless
// it is another zip, a plain pickle, gzip, zstd, tar, HDF5 or GGML, and so does a .pth that is not
// text.
std::optional<ForeignKind> recognise_remains(const Region& file, std::string_view name,
                                             std::string_view start) {
  if (mentions(start, "protocol_version") && mentions(start, "little_endian") &&
      mentions(start, "type_sizes")) {
    return ForeignKind::torch_legacy;
  }
  if (!other_format(start).empty()) return std::nullopt;
  constexpr std::uint64_t end_bytes = 16 << 10;
  const std::string end =
      file.read_text(file.size_bytes - std::min(file.size_bytes, end_bytes), end_bytes);
  const bool has_directory =
      mentions(end, zip::central_signature) && mentions(end, zip::end_signature);
  if (has_directory &&
      (mentions(end, "/data.pkl") || (mentions(end, "/data/") && mentions(end, "/version")))) {
    return ForeignKind::torch;
  }
  if (mentions(start, "/data.pkl") && !is_plain_text(start)) return ForeignKind::torch;
  if (has_directory && start.starts_with(zip::local_signature)) return std::nullopt; // another zip
  if (name.ends_with(".bin") && !has_known_bin_name(name)) return std::nullopt;
  const bool is_wreck = start.find_first_not_of('\0') == std::string_view::npos ||
                        start.starts_with(zip::local_signature.substr(0, start.size())) ||
                        !bad_download_cause(start).empty();
  // TensorFlow writes .ckpt files too, and Python's own .pth files are text.
  const bool may_be_other =
      name.ends_with(".ckpt") || (name.ends_with(".pth") && is_plain_text(start));
  return is_wreck || !may_be_other ? std::optional(ForeignKind::torch) : std::nullopt;
}

} // namespace

// The length of a header that is under 4 GiB, and then its JSON. A first name may be long.
bool starts_as_safetensors(std::string_view start) {
  if (start.size() < 10 || start.substr(4, 5) != std::string_view("\0\0\0\0{", 5)) return false;
  return start.substr(8, 2) == "{}" || mentions(start, "\"__metadata__\"") ||
         mentions(start, "\"dtype\"") || mentions(start, "\"data_offsets\"");
}

bool is_torch_index_name(std::string_view file_name) {
  return file_name.ends_with(".json") && mentions(file_name, ".bin.index.");
}

bool has_foreign_name(std::string_view file_name) {
  if (is_companion_name(file_name)) return false;
  return has_torch_name(file_name) || safetensors::is_index_name(file_name) ||
         is_torch_index_name(file_name) ||
         ends_with_any(file_name, {safetensors::extension, ".sft", ".gguf", numpy::array_extension,
                                   numpy::archive_extension});
}

std::optional<ForeignKind> recognise_foreign(const Region& file, std::string_view name) {
  if (is_companion_name(name)) return std::nullopt;
  if (safetensors::is_index_name(name) || is_torch_index_name(name))
    return ForeignKind::sharded_set;
  const std::string start = file.read_text(0, 2048);
  if (starts_as_safetensors(start)) return ForeignKind::safetensors;
  if (start.starts_with(gguf::magic) && !is_plain_text(start)) return ForeignKind::gguf;
  if (torch::starts_as_legacy_tar(start)) return ForeignKind::torch_legacy;
  if (start.starts_with(numpy::magic)) return ForeignKind::npy;
  if (starts_as_torch(start)) return ForeignKind::torch;
  if (starts_as_plain_pickle(start) && mentions(start.substr(0, 32), torch::legacy_magic)) {
    return ForeignKind::torch_legacy;
  }
  if (start.starts_with(torch::legacy_magic_text)) return ForeignKind::torch_legacy;
  if (zip::first_name(start).ends_with(numpy::array_extension)) return ForeignKind::npz;
  if (!has_foreign_name(name)) return std::nullopt;
  if (ends_with_any(name, {safetensors::extension, ".sft"})) return ForeignKind::safetensors;
  if (name.ends_with(".gguf")) return ForeignKind::gguf;
  if (has_torch_name(name))
    return recognise_remains(file, name, std::string_view(start).substr(0, 512));
  if (starts_as_plain_pickle(start)) return std::nullopt; // as ndarray.dump() writes
  return name.ends_with(numpy::array_extension) ? ForeignKind::npy : ForeignKind::npz;
}

std::string_view recognise_unchecked(const Region& file, std::string_view name) {
  if (is_companion_name(name)) return {};
  if (const std::string_view format = format_by_name(name); !format.empty()) return format;
  const std::string start = file.read_text(0, 512);
  const std::string_view format = other_format(start);
  if (format == "hdf5" || format == "ggml") return format;
  if (!has_foreign_name(name)) return {};
  if (!format.empty()) return format;
  if (start.starts_with(zip::local_signature)) return "zip";
  return name.ends_with(".ckpt") ? "unknown" : "";
}

std::optional<ForeignKind> recognise_foreign(aio::Context& context, const aio::Path& path) {
  return recognise_foreign(open_region(context, path), to_utf8(path.filename()));
}

} // namespace dscheckpoint::interop
