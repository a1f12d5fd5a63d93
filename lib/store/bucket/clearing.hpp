// Removing the objects of saves that are abandoned, replaced or deleted.
// The server's clock decides only when a clean-up is attempted. Conditional writes make it safe.
#pragma once

#include "store/bucket/marker.hpp"
#include "store/commits.hpp"

namespace dscheckpoint::store::bucket {

// The objects that have the names of one save.
struct Remains {
  std::vector<Entry> data; // with the notes of open uploads
  std::optional<Entry> marker;
};

std::map<std::string, Remains> sort_by_save(const std::vector<Entry>& entries);
void remove_data(const Folder& folder, const Remains& remains); // and abort its uploads

// Returns the markers among `entries` that say that their saves move sealed files, whether those
// saves are alive or not. The save `own_id` is left out.
std::vector<Marker> other_movers(const Folder& folder, const std::vector<Entry>& entries,
                                 const std::string& own_id);

// A save that was moving sealed files may only be paused, so its marker stays for a day as a
// warning to later saves: see publishing.hpp. It goes earlier only from a folder that has no
// checkpoint, and that the clearer is not saving to.
enum class Clearer { save, other };

// These take a listing of the folder, and turn their failures into warnings.
void clear_abandoned(const Folder& folder, const std::vector<Entry>& entries,
                     Collection& collection, Clearer clearer);
// `own` is a commit that has just been made, and `vouched` the ID of the one that it replaced.
struct Commit {
  std::string id;
  std::string etag;
};
void clear_replaced(const Folder& folder, const std::vector<Entry>& entries, const Commit& own,
                    const std::string& vouched);

void delete_checkpoint(const Folder& folder);
// These are Commits::move_unchecked() and Commits::delete_unchecked().
void move_objects(const Folder& from, const Folder& to);
void delete_objects(const Folder& folder);

// Returns the committed manifest's ID, or "" if there is no manifest. Throws if it is damaged.
std::string committed_id(const Folder& folder);

} // namespace dscheckpoint::store::bucket
