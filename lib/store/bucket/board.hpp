// The note board of ranks that meet in a bucket.
#pragma once

#include "store/bucket/folder.hpp"
#include "store/commits.hpp"

namespace dscheckpoint::store::bucket {

std::unique_ptr<NoteBoard> make_bucket_board(const Folder& place, const Call& call);
// Removes `name` if it is a board that nobody has written to for the length of a lease.
void collect_board(const Folder& place, std::string_view name, Collection& collection);

} // namespace dscheckpoint::store::bucket
