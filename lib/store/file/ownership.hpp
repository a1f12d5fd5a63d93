// Telling the files that a save has left from a user's files with the same kind of name.
#pragma once

#include "store/manifest.hpp"
#include "store/saves.hpp"

#include <set>

namespace dscheckpoint::store {

using FileNames = std::set<std::string, std::less<>>;

// The part of `files` that the save `id` wrote, and that may therefore be removed. A file counts if
// its content is ours or a manifest names it, as `vouched` does. Content cannot identify parity,
// ID-N.sealed or a file that a kill left blank. Such a file counts only if its ID is a real save's,
// as shown by the check digits or by another file of that save.
SaveFiles own_files(aio::Context& context, const Place& directory, const std::string& id,
                    const SaveFiles& files, const FileNames& vouched = {});

// list_saves(), with only own_files(), and without the saves that then have none.
std::map<std::string, SaveFiles> list_own_saves(aio::Context& context, const Place& directory,
                                                const FileNames& vouched = {});

// The files that the manifest names, if damage has made some of them unrecognisable; else none.
// Call it before that manifest is replaced, so that they can be removed afterwards.
FileNames vouched_by_manifest(aio::Context& context, const Place& directory);

// Whether manifest.json is one of ours, even if it is damaged.
bool has_own_manifest(aio::Context& context, const Place& directory);

// Whether the file is a note of a rank, or a heartbeat, or was about to become one.
bool is_own_note(aio::Context& context, const Path& path);

} // namespace dscheckpoint::store
