// Looking at other programs' files and folders, on a disk or in a bucket.
//
// In a bucket a folder is a prefix of other keys, and there are no links. Each question there is a
// request, so the Context remembers the answers for as long as it lives. It then sees each object
// as it was at the first look, and a read of an object that has since been replaced throws
// ErrorKind::incomplete.
#pragma once

#include "aio/paths.hpp"
#include "store/object.hpp"

namespace dscheckpoint::interop {

inline bool is_local(const aio::Path& path) { return store::Place(path).is_local(); }
bool is_top(const aio::Path& path); // a file system's root, or a bucket

// These work like status_if_present(), path_status() and list_directory(), but take URLs too. A
// status is equal to a later one while the file is unchanged.
std::optional<aio::FileStatus> find_source(aio::Context& context, const aio::Path& path,
                                           aio::Links links = aio::Links::follow);
aio::FileStatus source_status(aio::Context& context, const aio::Path& path);
std::vector<std::string> list_source(aio::Context& context, const aio::Path& folder);
// What an entry of a folder is, without following a link. After list_source() it costs no request.
std::optional<aio::FileType> entry_type(aio::Context& context, const aio::Path& path);

// Like find_source(), but returns nothing if permission is denied. In a bucket it finds only
// objects, and no folders.
std::optional<aio::FileStatus> status_if_visible(aio::Context& context, const aio::Path& path,
                                                 aio::Links links = aio::Links::follow);
// In a bucket, asks for all of these files at once, so that later questions need no request.
void look_ahead(aio::Context& context, std::vector<aio::Path> files);

// Throws if the file is missing.
std::shared_ptr<store::Object> open_source(aio::Context& context, const aio::Path& path,
                                           store::ReadHints hints = {});
// Returns whether `object` is the version of the file that `status` describes.
bool has_status(const store::Object& object, const aio::FileStatus& status);

} // namespace dscheckpoint::interop
