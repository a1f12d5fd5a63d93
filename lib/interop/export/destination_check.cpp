#include "interop/export/destination_check.hpp"

#include "base/failure.hpp"
#include "format/names.hpp"
#include "format/sealed.hpp"
#include "interop/cover/cover.hpp"
#include "store/file/ownership.hpp"
#include "store/file/publishing.hpp"
#include "store/rival_weights.hpp"
#include "store/sealed.hpp"

#include <algorithm>

namespace dscheckpoint::interop {
namespace {

// Files by their identity, so that no spelling or link hides one.
class FileSet {
public:
  explicit FileSet(aio::Context& context) : context_(context) {}

  void add(const aio::Path& path) {
    const auto status = aio::status_if_present(context_, path);
    if (status && status->inode != 0) files_.emplace(status->device, status->inode);
  }

  [[nodiscard]] bool contains(const aio::Path& path) const {
    const auto status = aio::status_if_present(context_, path);
    return status && files_.contains({status->device, status->inode});
  }

private:
  aio::Context& context_;
  std::set<std::pair<std::uint64_t, std::uint64_t>> files_;
};

[[noreturn]] void refuse_to_replace(const aio::Path& path, std::string cause, std::string advice) {
  throw Error(Fault{.kind = ErrorKind::exists,
                    .cause = std::move(cause),
                    .operation = "load",
                    .path = to_utf8(path),
                    .advice = std::move(advice)});
}

// An output replaces a link and not the file behind it, which harms only a cover that lists the
// link.
bool is_link_to_covered(aio::Context& context, const aio::Path& path, const Cover& cover) {
  const auto entry = aio::status_if_present(context, path, aio::Links::keep);
  if (!entry || entry->type != aio::FileType::link || cover.shards.empty()) return false;
  const SealedPart& part = cover.stored->manifest.shards[cover.shards.front()].sealed.value();
  const auto listed = aio::status_if_present(
      context, store::sealed_path(cover.stored->directory, part), aio::Links::keep);
  return !listed || !aio::same_file(*entry, *listed);
}

void check_not_covered(aio::Context& context, const aio::Path& path, const FileSet& replaced) {
  const std::optional<Cover> cover = find_cover(context, path);
  if (!cover || is_link_to_covered(context, path, *cover)) return;
  // A saved folder that was sealed brings its seal back with it.
  if (replaced.contains(store::manifest_path(cover->stored->directory))) return;
  if (format::is_in_place(cover->stored->manifest)) {
    refuse_to_replace(path, "it is sealed, and its seal would take the new file for damage",
                      text("Choose another path, or first remove the seal {}",
                           to_utf8(cover->stored->directory)));
  }
  refuse_to_replace(path, text("it is part of the checkpoint {}", to_utf8(cover->owner())),
                    "Choose a path outside that checkpoint");
}

// A saved checkpoint may be restored over itself, but another one would lose its manifest.
void check_no_checkpoint_lost(aio::Context& context, const aio::Path& path,
                              const FileSet& replaced) {
  const aio::Path folder = aio::parent_directory(path);
  if (path != store::manifest_path(store::Place(folder)).path() ||
      to_utf8(folder.filename()).ends_with(format::seal_suffix))
    return;
  for (const auto& [id, files] : store::list_own_saves(context, store::Place(folder))) {
    const auto is_replaced = [&](const std::string& name) {
      return replaced.contains(folder / name);
    };
    if (files.has_marker() || std::ranges::all_of(files.shards, is_replaced)) continue;
    refuse_to_replace(path, text("it is part of the checkpoint {}", to_utf8(folder)),
                      "Choose a path outside that checkpoint");
  }
}

} // namespace

void check_harmless(aio::Context& context, const AtomicOutput::Layout& layout, bool is_whole) {
  std::vector<aio::Path> outputs;
  outputs.reserve(layout.files.size());
  // path_below() refuses a name that would lead elsewhere.
  for (const std::string& file : layout.files)
    outputs.push_back(aio::path_below(layout.folder, file));
  if (!aio::status_if_present(context, layout.folder)) return;

  FileSet sources(context);
  bool converts_torch_weights = false;
  for (const aio::Path& path : context.privacy().sources()) {
    sources.add(path);
    converts_torch_weights = converts_torch_weights ||
                             (path.extension() == ".bin" &&
                              aio::same_file(aio::path_status(context, aio::parent_directory(path)),
                                             aio::path_status(context, layout.folder)));
  }
  FileSet replaced(context);
  for (const aio::Path& path : outputs) replaced.add(path);
  for (const aio::Path& path : outputs) {
    check_not_covered(context, path, replaced); // a seal may also list a file that is gone
    if (!aio::status_if_present(context, path, aio::Links::keep)) continue;
    check_no_checkpoint_lost(context, path, replaced);
    if (sources.contains(path)) {
      refuse_to_replace(path, "it is both a source and the destination", "Choose another path");
    }
  }
  // Weights that are converted in their own folder are no older than the output.
  const auto is_converted = [&](const std::string& rival) {
    return is_whole && converts_torch_weights &&
           (sources.contains(layout.folder / from_utf8(rival)) ||
            rival.ends_with(".bin.index.json"));
  };
  store::check_no_rival_weights(context, layout.folder, {layout.files.begin(), layout.files.end()},
                                "load", is_converted);
}

void check_not_named_as_file(aio::Context& context, const aio::Path& folder) {
  constexpr std::array extensions{".pt", ".pth", ".bin", ".npy", ".gguf", ".onnx", ".h5"};
  const std::string extension = to_utf8(folder.extension());
  if (std::ranges::count(extensions, extension) == 0 || !store::Place(folder).is_local()) return;
  const auto status = aio::status_if_present(context, folder);
  if (status && status->type == aio::FileType::directory) return;
  throw Error(
      Fault{.cause = text("no program would open a folder whose name ends in {}", extension),
            .path = to_utf8(folder),
            .advice = "Name a .safetensors or .npz file, or a folder without that ending. "
                      "For a torch file, give that name to `dscheckpoint convert`, with no slash "
                      "at its end and no option that asks for a folder"});
}

void check_sources_outlast_save(aio::Context& context, const store::Place& checkpoint) {
  if (!checkpoint.is_local()) return;
  const std::optional<store::Stored> old = store::open_if_sealing(context, checkpoint);
  if (!old) return;
  FileSet sealed(context);
  for (const SealedPart& file : format::sealed_files(old->manifest)) {
    sealed.add(store::sealed_path(checkpoint, file));
  }
  for (const aio::Path& source : context.privacy().sources()) {
    if (!sealed.contains(source)) continue;
    refuse("{} is both a source and a part of the checkpoint {}; choose another path",
           to_utf8(source), to_utf8(checkpoint));
  }
}

} // namespace dscheckpoint::interop
