// The table of other programs' formats. A new ForeignKind gets a row here.
#include "interop/check/file_check.hpp"

#include <algorithm>
#include <array>

namespace dscheckpoint::interop {
namespace {

struct Format {
  ForeignKind kind;
  std::string_view name;
  enum Storage { file, folder } storage;
  bool has_readable_tensors;
  ForeignReport (*check)(aio::Context&, const aio::Path&, ForeignKind, Reading);
};

ForeignReport check_lone_file(aio::Context& context, const aio::Path& path, ForeignKind kind,
                              Reading reading) {
  return check_file(context, path, kind, reading).report;
}

// Adapts the check of a format that has several files, and that serves only one kind.
template <auto check>
ForeignReport check_all_files(aio::Context& context, const aio::Path& path, ForeignKind /*kind*/,
                              Reading reading) {
  return check(context, path, reading);
}

constexpr std::array<Format, 12> formats{{
    {ForeignKind::torch, "torch", Format::file, true, check_lone_file},
    {ForeignKind::torch_legacy, "torch-legacy", Format::file, true, check_lone_file},
    {ForeignKind::npz, "npz", Format::file, true, check_lone_file},
    {ForeignKind::npy, "npy", Format::file, true, check_lone_file},
    {ForeignKind::safetensors, "safetensors", Format::file, true, check_lone_file},
    {ForeignKind::sharded_set, "sharded-set", Format::file, true, check_all_files<check_set>},
    {ForeignKind::gguf, "gguf", Format::file, true, check_all_files<check_split_gguf>},
    {ForeignKind::hub_file, "hub-file", Format::file, false, check_lone_file},
    {ForeignKind::dcp, "dcp", Format::folder, true, check_folder},
    {ForeignKind::orbax, "orbax", Format::folder, false, check_folder},
    {ForeignKind::trainer, "trainer", Format::folder, false, check_folder},
    {ForeignKind::deepspeed, "deepspeed", Format::folder, false, check_folder},
}};

const Format& format_of(ForeignKind kind) {
  return formats.at(
      static_cast<std::size_t>(std::ranges::find(formats, kind, &Format::kind) - formats.begin()));
}

} // namespace

std::string_view to_string(ForeignKind kind) { return format_of(kind).name; }

bool has_readable_tensors(ForeignKind kind) { return format_of(kind).has_readable_tensors; }

bool is_folder_kind(ForeignKind kind) { return format_of(kind).storage == Format::folder; }

ForeignReport check_foreign(aio::Context& context, const aio::Path& path, ForeignKind kind,
                            Reading reading) {
  return format_of(kind).check(context, path, kind, reading);
}

} // namespace dscheckpoint::interop
