#include "interop/open/open.hpp"

#include "base/failure.hpp"
#include "format/manifest.hpp"
#include "interop/check/training_folders.hpp"
#include "interop/cover/cover.hpp"
#include "interop/import/source_tree.hpp"
#include "interop/safetensors/shard_set.hpp"
#include "interop/sources.hpp"
#include "store/sealed_scope.hpp"

#include <algorithm>
#include <cerrno>

namespace dscheckpoint {
namespace interop {
namespace {

// A kill just after a commit leaves a sealed file under its own name, where it can still be read.
std::optional<ForeignPath> find_unpublished(aio::Context& context, const store::Place& path) {
  const std::optional<Cover> cover = find_cover(context, path);
  if (!cover) return std::nullopt;
  if (!cover->shards.empty()) {
    const SealedPart& part = cover->stored->manifest.shards[cover->shards.front()].sealed.value();
    const aio::Path own = cover->stored->directory / part.name;
    if (find_source(context, own))
      return ForeignPath{store::Place(own), named_file_kind(context, store::Place(own))};
  }
  cover->fail_missing(context, path);
}

std::optional<ForeignPath> find_in_folder(aio::Context& context, const store::Place& folder) {
  const std::vector<std::string> names = list_source(context, folder);
  if (store::holds_checkpoint(context, folder, names)) return std::nullopt;
  check_covered_files_present(context, folder);
  const std::optional<ForeignKind> kind = recognise_folder(context, folder, names);
  if (kind == ForeignKind::dcp || kind == ForeignKind::orbax) return ForeignPath{folder, kind};
  if (std::ranges::any_of(names,
                          [](auto& name) { return name.ends_with(safetensors::extension); })) {
    if (std::ranges::none_of(names, safetensors::is_index_name)) {
      parsing(folder, {}, [&] { check_numbered_shards(names); });
    }
    return ForeignPath{folder, std::nullopt};
  }
  for (const char* weights : {"pytorch_model.bin.index.json", "pytorch_model.bin"}) {
    if (std::ranges::binary_search(names, weights)) return find_foreign(context, folder / weights);
  }
  const std::string advice = naming_advice(names);
  if (advice.empty()) return std::nullopt;
  amending([&] { store::open_stored(context, folder); },
           [&](Fault& fault) {
             if (fault.kind != ErrorKind::incomplete) return;
             fault.advice = advice;
           });
  return std::nullopt;
}

// People give torch's extensions to checkpoints of ours too.
bool is_named_as_file(std::string_view name) {
  return has_foreign_name(name) && !name.ends_with(".ckpt") && !name.ends_with(".pt") &&
         !name.ends_with(".pth");
}

} // namespace

bool starts_like_manifest(aio::Context& context, const store::Place& folder) {
  return store::read_stamp(context, folder).value_or("").starts_with(format::manifest_opening);
}

ForeignKind named_file_kind(aio::Context& context, const store::Place& path) {
  const aio::FileStatus status = source_status(context, path);
  if (status.type == aio::FileType::regular) {
    if (const auto kind = recognise_foreign(context, path)) return *kind;
    if (hub::find_record(context, path)) return ForeignKind::hub_file;
    // Damage to its first bytes can hide a file's format. Its cover then says so.
    OpenFiles files(context);
    const auto file = std::make_shared<SourceFile>(files, path, status);
    if (file->cover() != nullptr) std::ignore = whole_file(file).read_text(0, 1);
  }
  throw Error(Fault{
      .kind = ErrorKind::usage,
      .cause = "it is not a directory, nor a torch, NumPy, GGUF or safetensors file or their index",
      .operation = "open",
      .path = to_utf8(path),
      .advice = "Name such a file, or the directory that holds manifest.json"});
}

std::optional<ForeignPath> find_foreign(aio::Context& context, const store::Place& path) {
  look_ahead_for_cover(context, path);
  const auto status = find_source(context, path);
  if (!status) return find_unpublished(context, path);
  if (status->type != aio::FileType::directory) {
    return ForeignPath{path, named_file_kind(context, path)};
  }
  // A checkpoint can be read without the right to list its folder.
  return starts_like_manifest(context, path) ? std::nullopt : find_in_folder(context, path);
}

std::unique_ptr<TensorSet> open(aio::Context& context, const store::Place& path,
                                const OpenOptions& options) {
  // In a bucket each question is a request, so the likelier answer is tried first.
  if (!path.is_local() && !is_named_as_file(to_utf8(path.filename()))) {
    try {
      return checkpoint::stored_tensors(context, store::open_stored(context, path));
    } catch (const Error& error) {
      const int code = error.fault().os_code;
      const bool may_be_foreign = error.kind() == ErrorKind::incomplete ||
                                  error.kind() == ErrorKind::damaged || code == ENOENT ||
                                  code == EACCES;
      const auto place = may_be_foreign ? find_foreign(context, path) : std::nullopt;
      if (!place) throw;
      return foreign_tensors(context, *place, options);
    }
  }
  if (const std::optional<ForeignPath> place = find_foreign(context, path)) {
    return foreign_tensors(context, *place, options);
  }
  return checkpoint::stored_tensors(context, store::open_stored(context, path));
}

Reader open_reader(const aio::Path& typed, const IoOptions& io, const OpenOptions& options) {
  return checkpoint::make_reader(io, [&](aio::Context& context) {
    return open(context, store::locate(context, typed), options);
  });
}

} // namespace interop

Reader::Reader(const std::filesystem::path& path, const IoOptions& options)
    : Reader(interop::open_reader(path, options, {})) {}

} // namespace dscheckpoint
