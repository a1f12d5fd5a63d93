#include "checkpoint/read/stored.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "store/file/ownership.hpp"
#include "store/file/rendezvous_folder.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

using format::Role;

[[noreturn]] void explain_no_manifest(aio::Context& context, const aio::Path& directory) {
  Fault fault{.kind = ErrorKind::incomplete, .operation = "open", .path = to_utf8(directory)};
  if (aio::path_status(context, directory).type != aio::FileType::directory) {
    fault.kind = ErrorKind::usage;
    fault.cause = "it is a file, and a checkpoint is a directory";
    fault.advice = "Name the directory that holds manifest.json";
  } else if (list_own_saves(context, directory).empty()) {
    fault.cause = "there is no checkpoint here: it has no manifest.json";
    fault.advice = "Check the path";
  } else {
    fault.cause = "no committed checkpoint: it has the files of a save, but no manifest.json";
    fault.advice = "If that save is still running, wait for it; else use an earlier checkpoint";
  }
  throw Error(std::move(fault));
}

void clear_if_abandoned(aio::Context& context, const aio::Path& directory, const std::string& id,
                        const SaveFiles& listed) {
  if (!listed.starting && !listed.pending && !listed.dead) return;
  const SaveFiles files = own_files(context, directory, id, listed);
  const auto marker = [&](Role role) { return directory / format::marker_name(id, role); };
  if (files.starting && !may_be_running(context, marker(Role::starting))) {
    aio::discard_file(context, marker(Role::starting));
  }
  if (files.pending) {
    if (may_be_running(context, marker(Role::pending))) return;
    // The commit renames this same file, so only one of the two can succeed.
    const aio::Status fenced =
        aio::rename_path(context, marker(Role::pending), marker(Role::dead), true);
    if (fenced.cause == aio::Cause::not_found) return;
    aio::check(fenced, marker(Role::pending));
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

void tidying(aio::Context& context, const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    context.warn(text("could not clear away old files: {}", error.what()));
  }
}

aio::Path manifest_path(const aio::Path& directory) { return directory / format::manifest_name; }

Stored open_stored(aio::Context& context, const aio::Path& directory, bool past_cache) {
  const aio::Path path = manifest_path(directory);
  const auto file = aio::File::open_if_present(context, path, aio::Access::read);
  if (!file) explain_no_manifest(context, directory);
  return parsing(path, damage_advice, [&] {
    const aio::FileStatus status = file->status();
    if (status.type != aio::FileType::regular) malformed("it is not a regular file");
    check_limit("the manifest's size", status.size_bytes, limits::max_manifest_bytes);
    if (past_cache) file->drop_cache();
    const std::string source = file->read_text(0, status.size_bytes);
    return Stored{directory, format::decode_manifest(source),
                  source.substr(0, format::manifest_seal_bytes), source.size()};
  });
}

std::optional<std::string> read_manifest_start(aio::Context& context, const aio::Path& directory,
                                               std::uint64_t most_bytes) {
  return aio::reopening([&]() -> std::optional<std::string> {
    const auto file =
        aio::File::open_if_present(context, manifest_path(directory), aio::Access::read);
    if (!file) return std::nullopt;
    const aio::FileStatus status = file->status();
    if (status.type != aio::FileType::regular) return "";
    return file->read_text(0, std::min(status.size_bytes, most_bytes));
  });
}

std::optional<std::string> read_seal(aio::Context& context, const aio::Path& directory) {
  return read_manifest_start(context, directory, format::manifest_seal_bytes);
}

std::map<std::string, SaveFiles> list_saves(aio::Context& context, const aio::Path& directory) {
  std::map<std::string, SaveFiles> saves;
  for (const std::string& name : aio::list_directory(context, directory)) {
    const std::optional<format::OwnFile> own = format::parse_own_name(name);
    if (!own) continue;
    SaveFiles& files = saves[std::string(own->id)];
    switch (own->role) {
    case Role::shard: files.shards.push_back(name); break;
    case Role::rendezvous: files.rendezvous.push_back(name); break;
    case Role::starting: files.starting = true; break;
    case Role::pending: files.pending = true; break;
    case Role::dead: files.dead = true; break;
    }
  }
  return saves;
}

bool is_committed_save(aio::Context& context, const aio::Path& directory, std::string_view id) {
  return read_seal(context, directory) && open_stored(context, directory).manifest.id == id;
}

bool may_be_running(aio::Context& context, const aio::Path& marker) {
  const auto file = aio::File::open_if_present(context, marker, aio::Access::update);
  return file && !file->try_lock().ok();
}

bool Spared::covers(std::string_view rendezvous_name) const {
  return rendezvous_name.substr(0, format::id_digits) == job_id &&
         format::rendezvous_serial(rendezvous_name) >= first_serial;
}

void clear_abandoned(aio::Context& context, const aio::Path& directory, std::string_view own_id,
                     const Spared& spared) {
  tidying(context, [&] {
    for (const auto& save : list_saves(context, directory)) {
      if (save.first == own_id) continue;
      tidying(context, [&] { clear_if_abandoned(context, directory, save.first, save.second); });
      for (const std::string& name : save.second.rendezvous) {
        const RendezvousFolder rendezvous(context, directory / name);
        tidying(context, [&] {
          if (!spared.covers(name) && rendezvous.is_abandoned()) rendezvous.remove();
        });
      }
    }
  });
}

void clear_dead(aio::Context& context, const aio::Path& directory) {
  if (!aio::status_if_present(context, directory)) return;
  for (const auto& [id, files] : list_saves(context, directory)) {
    if (files.dead && !files.pending) clear_if_abandoned(context, directory, id, files);
  }
}

bool discard_shards(aio::Context& context, const aio::Path& directory, const SaveFiles& files) {
  // A parity file is known only by the shards beside it, so those go last.
  bool all = true;
  for (const bool shards : {false, true}) {
    for (const std::string& name : files.shards) {
      if (name.ends_with(".shard") != shards) continue;
      all = aio::discard_file(context, directory / name) && all;
    }
    if (!all) break;
  }
  return all;
}

void clear_replaced(aio::Context& context, const aio::Path& directory, std::string_view own_id,
                    std::string_view seal, const FileNames& vouched) {
  tidying(context, [&] {
    // A save that has shards and no marker has committed already, or never will. If the manifest
    // is still ours after we have seen that, its commit came before ours.
    std::map<std::string, SaveFiles> saves = list_saves(context, directory);
    std::erase_if(saves, [&](const auto& save) {
      const aio::Path marker = directory / format::marker_name(save.first, Role::pending);
      return save.first == own_id || save.second.shards.empty() ||
             aio::status_if_present(context, marker);
    });
    if (saves.empty() || read_seal(context, directory) != seal) return;
    for (const auto& [id, files] : saves) {
      discard_shards(context, directory, own_files(context, directory, id, files, vouched));
    }
  });
}

} // namespace dscheckpoint::checkpoint
