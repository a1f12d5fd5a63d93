#include "interop/import/source_checkpoints.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "checkpoint/repair/diagnosis.hpp"
#include "format/names.hpp"
#include "store/file/ownership.hpp"

#include <set>

namespace dscheckpoint::interop {
namespace {

// What the save takes from one folder.
struct FolderSigns {
  bool whole = false; // the folder itself is a source or lies in one
  bool has_manifest = false;
  bool has_save_files = false;

  // Other programs write a manifest.json too, and one file of a checkpoint is only a file.
  [[nodiscard]] bool is_checkpoint(aio::Context& context, const aio::Path& folder) const {
    if (!whole) return has_manifest && has_save_files;
    if (has_manifest) return store::has_own_manifest(context, store::Place(folder));
    return !store::list_own_saves(context, store::Place(folder)).empty();
  }
};

std::map<aio::Path, FolderSigns> folders_with_signs(const SourceTree& tree,
                                                    const std::set<aio::Path>& named) {
  std::map<aio::Path, FolderSigns> folders;
  for (const auto& [stored_name, file] : tree.files) {
    const std::string name = to_utf8(file->path().filename());
    const std::optional<format::OwnFile> own = format::parse_own_name(name);
    const bool of_save =
        own && (own->role == format::Role::shard || own->role == format::Role::pending);
    if (!of_save && name != format::manifest_name) continue;
    FolderSigns& signs = folders[aio::parent_directory(file->path())];
    (of_save ? signs.has_save_files : signs.has_manifest) = true;
    signs.whole = signs.whole || !named.contains(file->path());
  }
  return folders;
}

void verify_source(aio::Context& context, const aio::Path& checkpoint) {
  amending(
      [&] {
        VerifyReport report = checkpoint::diagnose(context, store::Place(checkpoint));
        if (!report.ok()) throw Error(std::move(report.faults));
      },
      [&](Fault& fault) {
        if (fault.kind == ErrorKind::interrupted) return;
        fault.cause = text("the source {} is a checkpoint that does not verify: {}",
                           to_utf8(checkpoint), fault.cause);
      });
}

} // namespace

void check_source_checkpoints(aio::Context& context, const SourceTree& tree,
                              const std::vector<aio::Path>& named, bool strict) {
  const std::set<aio::Path> sources(named.begin(), named.end());
  for (const auto& [folder, signs] : folders_with_signs(tree, sources)) {
    if (!signs.is_checkpoint(context, folder)) continue;
    if (!signs.has_manifest && !strict && !sources.contains(folder)) {
      context.warn(text("{} holds a save that was never committed; its files are stored as they "
                        "are, and cannot be loaded",
                        to_utf8(folder)));
      continue;
    }
    verify_source(context, folder);
    context.note_fallback(
        text("{} is a checkpoint; it is stored as plain files, not copied, so its "
             "tensors are not tensors of the new one. To copy it, copy its folder",
             to_utf8(folder)));
  }
}

} // namespace dscheckpoint::interop
