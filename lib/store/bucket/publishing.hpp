// Moving a checkpoint's sealed files between their own names, ID-N.sealed, and their paths. A move
// is a copy and then a deletion. Readers take either name, so the checkpoint is whole throughout.
//
// A copy and a deletion take no condition, so two saves must not move files at once. Each says in
// its marker that it is about to, and then waits for any other marker that says the same.
#pragma once

#include "dscheckpoint/manifest.hpp"
#include "store/bucket/folder.hpp"

namespace dscheckpoint::store::bucket {

// Refuses a manifest whose sealed files would replace objects that are there.
void check_paths_free(const Folder& folder, const Manifest& manifest);

// Both continue where an earlier call was cut short. retract_files() calls `before_deleting` after
// its copies, which may have taken long.
void publish_files(const Folder& folder, const Manifest& manifest);
void retract_files(const Folder& folder, const Manifest& manifest,
                   const std::function<void()>& before_deleting);

// Returns the paths at which the manifest's sealed files lie now.
std::vector<std::string> published_paths(const Folder& folder, const Manifest& manifest);

} // namespace dscheckpoint::store::bucket
