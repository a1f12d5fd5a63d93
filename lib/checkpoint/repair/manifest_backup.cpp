#include "checkpoint/repair/manifest_backup.hpp"

#include "base/failure.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "store/manifest.hpp"
#include "store/saves.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

// The save that the broken manifest still names, or else the only one that can have committed.
std::optional<std::string> committed_id(aio::Context& context, const store::Place& directory,
                                        std::string_view remains) {
  std::vector<std::string> unmarked;
  for (const auto& [id, files] : store::list_saves(context, directory)) {
    if (remains.find(text("\"name\":\"{}-", id)) != std::string_view::npos) return id;
    if (!files.has_marker()) unmarked.push_back(id);
  }
  return unmarked.size() == 1 ? std::optional(unmarked.front()) : std::nullopt;
}

std::optional<Recovered> recover_manifest(aio::Context& context, const store::Place& directory,
                                          const std::vector<store::Place>& copies, bool readable) {
  const std::string remains =
      readable ? store::read_manifest_text(context, store::manifest_path(directory)) : "";
  if (const std::optional<std::string> original = format::undo_text_conversion(remains)) {
    return Recovered{{directory, format::decode_manifest(*original), {}, original->size()},
                     remains.substr(0, format::manifest_stamp_bytes),
                     store::manifest_path(directory)};
  }
  const std::optional<std::string> id = committed_id(context, directory, remains);
  if (!id) return std::nullopt;
  std::vector<store::Place> sources{directory / format::backup_name(*id)};
  for (const store::Place& copy : copies) {
    sources.push_back(store::manifest_path(copy));
    sources.push_back(copy / format::backup_name(*id));
  }
  for (const store::Place& source : sources) {
    Recovered found{{directory}, remains.substr(0, format::manifest_stamp_bytes), source};
    try {
      found.stored.manifest_bytes =
          store::read_manifest_copy(context, source, found.stored.manifest).size();
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::damaged) throw;
    }
    if (found.stored.manifest.id == *id) return found;
  }
  return std::nullopt;
}

} // namespace

Recovered open_or_recover(aio::Context& context, const store::Place& directory,
                          const std::vector<store::Place>& copies) {
  try {
    Recovered found{
        store::open_stored(context, directory, true), {}, store::manifest_path(directory)};
    found.stamp = found.stored.stamp;
    return found;
  } catch (const Error& error) {
    const bool unreadable = dynamic_cast<const store::Unreadable*>(&error) != nullptr;
    const bool missing = error.kind() == ErrorKind::incomplete;
    if (error.kind() != ErrorKind::damaged && !missing && !unreadable) throw;
    std::optional<Recovered> found = recover_manifest(context, directory, copies, !unreadable);
    if (!found) throw;
    if (missing && !found->stamp.empty()) throw; // a save has committed since we looked
    found->fault = missing ? damage_in(store::manifest_path(directory), "the manifest is missing")
                           : error.fault();
    if (unreadable)
      found->unreadable = store::object_status(context, store::manifest_path(directory));
    if (unreadable && !found->unreadable) throw;
    return std::move(*found);
  }
}

} // namespace dscheckpoint::checkpoint
