// Moving a checkpoint's sealed files between their own names, ID-N.sealed, and their paths. A move
// is a copy and then a deletion. Readers take either name, so the checkpoint is whole throughout.
//
// A copy and a deletion take no condition, so two saves must not move files at once. Each says in
// its marker that it is about to, and then waits for any other marker that says the same.
//
// That wait ends with the other save's lease. The other save may only be paused, though, and may
// yet delete or replace an object at a path. A condition on the ETag would not stop it, because
// two saves often have a file with equal bytes. So a save that finds such a lapsed marker leaves
// its files under both names.
#pragma once

#include "dscheckpoint/manifest.hpp"
#include "store/bucket/folder.hpp"

namespace dscheckpoint::store::bucket {

// Refuses a manifest whose sealed files would replace objects that are there.
void check_paths_free(const Folder& folder, const Manifest& manifest);

// Both continue where an earlier call was cut short. They call their callback after the copies,
// which may have taken long. If `is_alone` returns false, the files keep their own names too.
void publish_files(const Folder& folder, const Manifest& manifest,
                   const std::function<bool()>& is_alone);
void retract_files(const Folder& folder, const Manifest& manifest,
                   const std::function<void()>& before_deleting);

// Returns the paths at which the manifest's sealed files lie now.
std::vector<std::string> published_paths(const Folder& folder, const Manifest& manifest);

} // namespace dscheckpoint::store::bucket
