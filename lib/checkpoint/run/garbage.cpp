#include "checkpoint/run/garbage.hpp"

#include "aio/location.hpp"
#include "aio/paths.hpp"
#include "base/text.hpp"
#include "format/names.hpp"
#include "store/file/ownership.hpp"
#include "store/file/rendezvous_folder.hpp"

namespace dscheckpoint {
namespace checkpoint {
namespace {

// The files of a step folder that no checkpoint needs and no running save owns, with their sizes.
std::map<aio::Path, std::uint64_t> find_garbage(aio::Context& context, const aio::Path& directory,
                                                const std::map<std::string, SaveFiles>& saves) {
  using format::Role;
  std::map<aio::Path, std::uint64_t> sizes;
  const auto add = [&](const std::string& name) {
    const auto file = aio::status_if_present(context, directory / name);
    if (file) sizes[directory / name] = file->size_bytes;
  };
  for (const auto& [id, listed] : saves) {
    if (!listed.starting && !listed.pending && !listed.dead) continue;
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
void remove_dead_shards(aio::Context& context, const aio::Path& directory) {
  std::vector<SaveFiles> dead;
  for (const auto& [id, listed] : list_saves(context, directory)) {
    SaveFiles files = listed.dead ? own_files(context, directory, id, listed) : SaveFiles{};
    if (files.dead) dead.push_back(std::move(files));
  }
  if (dead.empty() || read_seal(context, directory)) return;
  aio::sync_directory(context, directory);
  for (const SaveFiles& files : dead) discard_shards(context, directory, files);
  aio::sync_directory(context, directory);
}

bool is_folder(aio::Context& context, const aio::Path& path) {
  const auto status = aio::status_if_present(context, path, aio::Links::keep);
  return status && status->type == aio::FileType::directory;
}

} // namespace

void delete_checkpoint(aio::Context& context, const aio::Path& directory) {
  const Stored stored = open_stored(context, directory);
  const aio::Path manifest = manifest_path(directory);
  const aio::Path marker = directory / format::marker_name(stored.manifest.id, format::Role::dead);
  // Shards of a replaced generation, left by a kill, would later look like a lost checkpoint.
  clear_replaced(context, directory, stored.manifest.id, stored.seal);
  aio::check(aio::rename_path(context, manifest, marker, true), manifest);
  remove_dead_shards(context, directory);
  clear_abandoned(context, directory, {});
  aio::discard_directory(context, directory);
}

void GarbageCollector::collect_rendezvous(const aio::Path& path) {
  tidying(context_, [&] {
    const RendezvousFolder rendezvous(context_, path);
    if (spared_.covers(to_utf8(path.filename())) || !is_folder(context_, path) ||
        !rendezvous.is_abandoned())
      return;
    std::uint64_t size_bytes = 0;
    for (const aio::Path& file : rendezvous.files()) {
      size_bytes += aio::status_if_present(context_, file).value_or(aio::FileStatus{}).size_bytes;
    }
    if (!dry_run_) rendezvous.remove();
    if (!dry_run_ && aio::status_if_present(context_, path, aio::Links::keep)) return;
    garbage.files.push_back(path);
    garbage.size_bytes += size_bytes;
  });
}

void GarbageCollector::collect_step(const aio::Path& directory) {
  tidying(context_, [&] {
    if (!is_folder(context_, directory)) return;
    const std::size_t count_before = garbage.files.size();
    const std::map<std::string, SaveFiles> saves = list_saves(context_, directory);
    for (const auto& save : saves) {
      for (const std::string& name : save.second.rendezvous) collect_rendezvous(directory / name);
    }
    const std::map<aio::Path, std::uint64_t> sizes = find_garbage(context_, directory, saves);
    if (!dry_run_ && !sizes.empty()) {
      remove_dead_shards(context_, directory);
      clear_abandoned(context_, directory, {}, spared_);
    }
    for (const auto& [path, size] : sizes) {
      if (!dry_run_ && aio::status_if_present(context_, path)) continue;
      garbage.files.push_back(path);
      garbage.size_bytes += size;
    }
    // A folder that was empty already may be the user's.
    if (!dry_run_ && garbage.files.size() > count_before)
      aio::discard_directory(context_, directory);
  });
}

} // namespace checkpoint

Garbage collect_garbage(const std::filesystem::path& root, bool dry_run, const IoOptions& options) {
  aio::Context context(options);
  const checkpoint::RunFolder folder(aio::locate(context, root));
  const checkpoint::RunFolder::Names names = folder.read_names(context);
  checkpoint::GarbageCollector collector(context, dry_run);
  for (const std::string& name : names.rendezvous)
    collector.collect_rendezvous(folder.root() / name);
  for (const std::uint64_t step : names.steps) collector.collect_step(folder.path_of(step));
  collector.garbage.statistics = context.statistics();
  return std::move(collector.garbage);
}

} // namespace dscheckpoint
