#include "store/file/clearing.hpp"

#include "aio/paths.hpp"
#include "aio/side_by_side.hpp"
#include "format/names.hpp"
#include "store/file/lease.hpp"
#include "store/file/rendezvous_folder.hpp"

#include <algorithm>

namespace dscheckpoint::store {
namespace {

using format::Role;

void clear_if_abandoned(aio::Context& context, const Place& directory, const std::string& id,
                        const SaveFiles& listed) {
  if (!listed.has_marker()) return;
  const SaveFiles files = own_files(context, directory, id, listed);
  const auto marker = [&](Role role) { return directory / format::marker_name(id, role); };
  if (files.starting && !Lease::may_be_held(context, marker(Role::starting))) {
    aio::discard_file(context, marker(Role::starting));
  }
  if (files.pending) {
    const Path pending = marker(Role::pending);
    if (Lease::fence(context, pending, pending, marker(Role::dead)) != Lease::Fence::fenced) return;
  } else if (!files.dead) {
    return;
  }
  // A commit by link and unlink leaves its marker behind if it is killed between the two.
  const bool committed = is_committed_save(context, directory, id);
  // The save may have added files until it was fenced.
  const auto all = [&] {
    return own_files(context, directory, id, list_saves(context, directory)[id]);
  };
  if (committed || discard_shards(context, directory, all())) {
    aio::discard_file(context, marker(Role::dead));
  }
}

} // namespace

bool is_committed_save(aio::Context& context, const Place& directory, std::string_view id) {
  return read_stamp(context, directory) && open_stored(context, directory).manifest.id == id;
}

bool is_running(aio::Context& context, const Place& directory, const std::string& id,
                const SaveFiles& files) {
  const auto locked = [&](format::Role role) {
    try {
      return Lease::may_be_held(context, directory / format::marker_name(id, role));
    } catch (const Error&) {
      return true; // as on a read-only mount, where the lock cannot be tried
    }
  };
  return (files.starting && locked(format::Role::starting)) ||
         (files.pending && locked(format::Role::pending));
}

void clear_abandoned(aio::Context& context, const Place& directory, std::string_view own_id,
                     const Spared& spared) {
  tidying(context, [&] {
    for (const auto& save : list_saves(context, directory)) {
      if (save.first == own_id) continue;
      tidying(context, [&] { clear_if_abandoned(context, directory, save.first, save.second); });
      for (const std::string& name : save.second.boards) {
        const RendezvousFolder rendezvous(context, directory / name);
        tidying(context, [&] {
          if (!spared.covers(name) && rendezvous.is_abandoned()) rendezvous.remove();
        });
      }
    }
  });
}

void clear_dead(aio::Context& context, const Place& directory) {
  if (!aio::status_if_present(context, directory)) return;
  for (const auto& [id, files] : list_saves(context, directory)) {
    if (files.dead && !files.pending) clear_if_abandoned(context, directory, id, files);
  }
}

bool discard_shards(aio::Context& context, const Place& directory, const SaveFiles& files) {
  // A parity file is known only by the shards beside it, so those go last.
  std::atomic<bool> all = true;
  for (const bool shards : {false, true}) {
    aio::side_by_side(files.shards.size(), [&](std::size_t index) {
      const std::string& name = files.shards[index];
      if (name.ends_with(".shard") == shards && !aio::discard_file(context, directory / name)) {
        all = false;
      }
    });
    if (!all) break;
  }
  return all;
}

void clear_replaced(aio::Context& context, const Place& directory, std::string_view own_id,
                    std::string_view stamp, const FileNames& vouched) {
  tidying(context, [&] {
    // A save that has shards and no marker has committed already, or never will. If the manifest
    // is still ours after we have seen that, its commit came before ours.
    std::map<std::string, SaveFiles> saves = list_saves(context, directory);
    std::erase_if(saves, [&](const auto& save) {
      const Path marker = directory / format::marker_name(save.first, Role::pending);
      return save.first == own_id || save.second.shards.empty() ||
             aio::status_if_present(context, marker);
    });
    if (saves.empty() || read_stamp(context, directory) != stamp) return;
    for (const auto& [id, files] : saves) {
      discard_shards(context, directory, own_files(context, directory, id, files, vouched));
    }
  });
}

} // namespace dscheckpoint::store
