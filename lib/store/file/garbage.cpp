#include "store/file/garbage.hpp"

#include "aio/file.hpp"
#include "aio/paths.hpp"
#include "base/text.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "store/file/clearing.hpp"
#include "store/file/publishing.hpp"
#include "store/file/rendezvous_folder.hpp"

#include <algorithm>

namespace dscheckpoint::store {
namespace {

// The files of a step folder that no checkpoint needs and no running save owns, with their sizes.
std::map<Path, std::uint64_t> find_garbage(aio::Context& context, const Place& directory,
                                           const std::map<std::string, SaveFiles>& saves) {
  using format::Role;
  std::map<Path, std::uint64_t> sizes;
  const auto add = [&](const std::string& name) {
    const auto file = aio::status_if_present(context, directory / name);
    if (file) sizes[directory / name] = file->size_bytes;
  };
  for (const auto& [id, listed] : saves) {
    if (!listed.has_marker()) continue;
    const SaveFiles files = own_files(context, directory, id, listed);
    if (is_running(context, directory, id, files)) continue;
    if (files.starting) add(format::marker_name(id, Role::starting));
    if (files.pending) add(format::marker_name(id, Role::pending));
    if (files.dead) add(format::marker_name(id, Role::dead));
    if (!(files.pending || files.dead) || is_committed_save(context, directory, id)) continue;
    for (const std::string& shard : files.shards) add(shard);
  }
  return sizes;
}

// Removes the shards of deleted checkpoints, in an order that holds through a power cut: while the
// manifest may come back they must all stay, and without their marker they would look like damage.
void remove_dead_shards(aio::Context& context, const Place& directory) {
  std::vector<SaveFiles> dead;
  for (const auto& [id, listed] : list_saves(context, directory)) {
    SaveFiles files = listed.dead ? own_files(context, directory, id, listed) : SaveFiles{};
    if (files.dead) dead.push_back(std::move(files));
  }
  if (dead.empty() || read_stamp(context, directory)) return;
  aio::sync_directory(context, directory);
  for (const SaveFiles& files : dead) discard_shards(context, directory, files);
  aio::sync_directory(context, directory);
}

// Another process may have saved over the checkpoint, as pruning does, just before its manifest
// became `marker`. Without a marker of their own, that save's shards would look like damage.
void mark_if_replaced(aio::Context& context, const Stored& deleted, const Path& marker) {
  const std::string moved = read_manifest_text(context, Place(marker));
  if (moved.starts_with(deleted.stamp) || !format::matches_stamp(moved)) return;
  const Manifest later = format::decode_manifest(moved);
  const Path own_marker = deleted.directory / format::marker_name(later.id, format::Role::dead);
  aio::File(context, own_marker, aio::Access::create).close();
  retract_files(context, deleted.directory, later);
}

bool is_folder(aio::Context& context, const Path& path) {
  const auto status = aio::status_if_present(context, path, aio::Links::keep);
  return status && status->type == aio::FileType::directory;
}

// Returns false if a folder stays that is empty, or will be once its removed files are closed.
bool remove_if_empty(aio::Context& context, const Place& directory) {
  if (aio::discard_directory(context, directory) || !is_folder(context, directory)) return true;
  return !std::ranges::all_of(aio::list_directory(context, directory),
                              [&](const std::string& name) {
                                return aio::is_removed_file(context, directory / from_utf8(name));
                              });
}

// Runs `clear`, and removes the folder if that leaves it empty. An empty folder may be the user's,
// so until a step's folder is gone, a tombstone beside it shows that it is ours.
void clear_and_remove(aio::Context& context, const Place& directory,
                      const std::function<void()>& clear) {
  std::optional<Path> tombstone;
  if (const auto step = format::parse_step_name(to_utf8(directory.filename()))) {
    tidying(context, [&] {
      const Path path =
          aio::parent_directory(directory) / format::tombstone_name({new_id(), *step});
      aio::File file(context, path, aio::Access::create);
      tombstone = path;
      file.close();
    });
  }
  clear();
  if (remove_if_empty(context, directory) && tombstone) aio::discard_file(context, *tombstone);
}

void collect_tombstone(aio::Context& context, const Path& path, const format::Tombstone& tombstone,
                       Collection& collection) {
  const auto status = aio::status_if_present(context, path, aio::Links::keep);
  if (!has_check_digits(tombstone.id) || !status || status->type != aio::FileType::regular ||
      status->size_bytes != 0) {
    return;
  }
  const Place directory(aio::parent_directory(path) / format::step_name(tombstone.step));
  if (!collection.dry_run) {
    if (is_folder(context, directory) && !remove_if_empty(context, directory)) return;
    if (!aio::discard_file(context, path)) return;
  }
  collection.garbage.files.push_back(path);
}

void collect_rendezvous(aio::Context& context, const Path& path, Collection& collection) {
  Garbage& garbage = collection.garbage;
  tidying(context, [&] {
    const RendezvousFolder rendezvous(context, path);
    if (collection.spared.covers(to_utf8(path.filename())) || !is_folder(context, path) ||
        !rendezvous.is_abandoned())
      return;
    std::uint64_t size_bytes = 0;
    for (const Path& file : rendezvous.files()) {
      size_bytes += aio::status_if_present(context, file).value_or(aio::FileStatus{}).size_bytes;
    }
    if (!collection.dry_run) rendezvous.remove();
    if (!collection.dry_run && aio::status_if_present(context, path, aio::Links::keep)) return;
    garbage.files.push_back(path);
    garbage.size_bytes += size_bytes;
  });
}

} // namespace

void delete_from_folder(aio::Context& context, const Place& directory) {
  const Stored stored = open_stored(context, directory);
  const Path manifest = manifest_path(directory);
  const Path marker = directory / format::marker_name(stored.manifest.id, format::Role::dead);
  // Shards of a replaced generation, left by a kill, would later look like a lost checkpoint.
  clear_replaced(context, directory, stored.manifest.id, stored.stamp);
  retract_files(context, directory, stored.manifest);
  aio::check(aio::rename_path(context, manifest, marker, true), manifest);
  tidying(context, [&] { mark_if_replaced(context, stored, marker); });
  remove_dead_shards(context, directory);
  clear_and_remove(context, directory, [&] { clear_abandoned(context, directory, {}); });
}

void collect_leftover(aio::Context& context, const Path& path, Collection& collection) {
  const auto tombstone = format::parse_tombstone_name(to_utf8(path.filename()));
  if (!tombstone) return collect_rendezvous(context, path, collection);
  tidying(context, [&] { collect_tombstone(context, path, *tombstone, collection); });
}

void collect_folder(aio::Context& context, const Place& directory, Collection& collection) {
  Garbage& garbage = collection.garbage;
  tidying(context, [&] {
    if (!is_folder(context, directory)) return;
    const std::map<std::string, SaveFiles> saves = list_saves(context, directory);
    const std::map<Path, std::uint64_t> sizes = find_garbage(context, directory, saves);
    const auto collect = [&] {
      for (const auto& save : saves) {
        for (const std::string& name : save.second.boards)
          collect_rendezvous(context, directory / name, collection);
      }
      if (!collection.dry_run && !sizes.empty()) {
        remove_dead_shards(context, directory);
        clear_abandoned(context, directory, {}, collection.spared);
      }
      for (const auto& [path, size] : sizes) {
        if (!collection.dry_run && aio::status_if_present(context, path)) continue;
        garbage.files.push_back(path);
        garbage.size_bytes += size;
      }
    };
    const bool has_boards =
        std::ranges::any_of(saves, [](const auto& save) { return !save.second.boards.empty(); });
    if (collection.dry_run || (sizes.empty() && !has_boards)) return collect();
    clear_and_remove(context, directory, collect);
  });
}

} // namespace dscheckpoint::store
