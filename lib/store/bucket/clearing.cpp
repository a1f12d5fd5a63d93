#include "store/bucket/clearing.hpp"

#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "store/bucket/board.hpp"
#include "store/bucket/publishing.hpp"
#include "store/manifest.hpp"
#include "store/saves.hpp"

#include <array>

namespace dscheckpoint::store::bucket {
namespace {

std::string_view without_note_suffix(std::string_view name) {
  return name.ends_with(upload_suffix) ? name.substr(0, name.size() - upload_suffix.size()) : name;
}

std::string manifest_etag(const Folder& folder) {
  return folder.head(format::manifest_name).value_or(Head{}).etag;
}

// After this the save can never commit, unless it has already.
bool fence(const Folder& folder, const std::string& id, const Marker& marker, bool dry_run) {
  if (marker.state == Marker::State::dead) return true;
  if (marker.is_alive()) return false;
  // Its commit may be on its way, and only another commit can make that fail.
  if (marker.state == Marker::State::committing && manifest_etag(folder) == marker.replaces) {
    return false;
  }
  Marker dead = marker;
  dead.state = Marker::State::dead;
  return dry_run || folder.put_if(marker_of(id), dead.encode(), marker.etag);
}

void clear_if_abandoned(const Folder& folder, const std::string& id, Collection& collection,
                        Clearer clearer) {
  const std::optional<Marker> marker = read_marker(folder, id);
  if (!marker || !fence(folder, id, *marker, collection.dry_run)) return;
  const std::string current = committed_id(folder);
  Remains remains = sort_by_save(folder.list())[id]; // it may have added some until it was fenced
  if (current == id) remains.data.clear();
  const bool is_remembered =
      marker->moves_files && (clearer == Clearer::save || !current.empty()) &&
      (marker->state != Marker::State::dead || marker->age < std::chrono::hours(24));
  if (!collection.dry_run) {
    if (current.empty()) folder.remove_all(marker->paths);
    remove_data(folder, remains);
    if (!is_remembered) {
      folder.remove(marker_of(id));
    } else if (!marker->paths.empty()) { // saves wait for a marker that has paths
      folder.put(marker_of(id), bytes_of(Marker{.moves_files = true}.encode()));
    }
  }
  if (remains.marker && !is_remembered) remains.data.push_back(*remains.marker);
  for (const Entry& entry : remains.data) {
    collection.garbage.files.push_back(folder.path_of(entry.name));
    collection.garbage.size_bytes += entry.size_bytes;
  }
}

// All objects below a folder, in the order of their deletion. The manifests come first, so that
// none names a missing object. The objects of saves come last, because they show that whatever is
// left is a damaged checkpoint.
using Stages = std::array<std::vector<std::string>, 3>;

Stages list_in_stages(const Folder& folder) {
  Stages stages;
  for (const Entry& entry : folder.list(true)) {
    const bool is_manifest = entry.name.substr(entry.name.rfind('/') + 1) == format::manifest_name;
    stages.at(is_manifest ? 0 : format::parse_own_name(entry.name) ? 2 : 1).push_back(entry.name);
  }
  return stages;
}

} // namespace

std::map<std::string, Remains> sort_by_save(const std::vector<Entry>& entries) {
  std::map<std::string, Remains> saves;
  for (const Entry& entry : entries) {
    const auto own = format::parse_own_name(without_note_suffix(entry.name));
    if (!own || entry.is_folder) continue;
    const std::string id(own->id);
    if (own->role == format::Role::shard) saves[id].data.push_back(entry);
    if (entry.name == marker_of(id)) saves[id].marker = entry;
  }
  return saves;
}

std::vector<Marker> other_movers(const Folder& folder, const std::vector<Entry>& entries,
                                 const std::string& own_id) {
  std::vector<Marker> movers;
  for (const auto& [id, remains] : sort_by_save(entries)) {
    const auto marker = remains.marker && id != own_id ? read_marker(folder, id) : std::nullopt;
    if (marker && marker->moves_files) movers.push_back(*marker);
  }
  return movers;
}

void remove_data(const Folder& folder, const Remains& remains) {
  std::vector<std::string> names;
  for (const Entry& entry : remains.data) {
    names.push_back(entry.name);
    if (entry.name.ends_with(upload_suffix)) folder.abort_upload(entry.name);
  }
  folder.remove_all(names);
}

std::string committed_id(const Folder& folder) {
  const std::optional<Head> head = folder.head(format::manifest_name, limits::max_manifest_bytes);
  if (!head) return {};
  return parsing(folder.path_of(format::manifest_name), damage_advice,
                 [&] { return format::decode_manifest(head->start).id; });
}

void clear_abandoned(const Folder& folder, const std::vector<Entry>& entries,
                     Collection& collection, Clearer clearer) {
  for (const auto& save : sort_by_save(entries)) {
    if (!save.second.marker) continue;
    tidying(folder.context(), [&] { clear_if_abandoned(folder, save.first, collection, clearer); });
  }
  for (const Entry& entry : entries) {
    if (entry.is_folder) collect_board(folder, entry.name, collection);
  }
}

// A save that has data and no marker has committed already, or never will. So if the manifest is
// another's after we have seen that, nothing needs its data.
void clear_replaced(const Folder& folder, const std::vector<Entry>& entries, const Commit& own,
                    const std::string& vouched) {
  tidying(folder.context(), [&] {
    std::map<std::string, Remains> saves = sort_by_save(entries);
    std::erase_if(saves, [&](const auto& save) {
      const std::string& id = save.first;
      return !(has_check_digits(id) || id == vouched) ||
             (id != own.id && folder.head(marker_of(id))); // a listing is no snapshot
    });
    const std::string current = manifest_etag(folder) == own.etag ? own.id : committed_id(folder);
    if (current.empty()) return;
    for (const auto& [id, remains] : saves) {
      if (id != current) remove_data(folder, remains);
    }
  });
}

void delete_checkpoint(const Folder& folder) {
  const Stored stored = open_stored(folder.context(), folder.path());
  const std::string& id = stored.manifest.id;
  const std::vector<Entry> entries = folder.list();
  // The data of a replaced save, left by a kill, would later look like a lost checkpoint.
  clear_replaced(folder, entries, {id, "none"}, {});
  Marker marker{Marker::State::running, folder.settings().lease};
  marker.paths = published_paths(folder, stored.manifest);
  marker.moves_files = !marker.paths.empty();
  folder.put(marker_of(id), bytes_of(marker.encode()));
  folder.remove(format::manifest_name);
  folder.remove_all(marker.paths);
  remove_data(folder, sort_by_save(entries)[id]);
  folder.remove(marker_of(id));
  Collection abandoned;
  clear_abandoned(folder, entries, abandoned, Clearer::other);
}

void move_objects(const Folder& from, const Folder& to) {
  const Stages stages = list_in_stages(from);
  for (auto stage = stages.rbegin(); stage != stages.rend(); ++stage) {
    for (const std::string& name : *stage) {
      if (to.copy(from, name, name)) continue;
      throw Error(Fault{.kind = ErrorKind::incomplete,
                        .cause = "it was replaced or deleted while it was being moved",
                        .operation = "CopyObject",
                        .path = to_utf8(from.path_of(name)),
                        .advice = "Try again when nothing else writes there"});
    }
  }
  for (const std::vector<std::string>& names : stages) from.remove_all(names);
}

void delete_objects(const Folder& folder) {
  for (const std::vector<std::string>& names : list_in_stages(folder)) folder.remove_all(names);
}

} // namespace dscheckpoint::store::bucket
