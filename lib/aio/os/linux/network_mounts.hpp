// Linux's NFS and SMB clients answer many calls from their caches, and so can miss what another
// machine has done up to a minute earlier. These functions make them ask the server. They are only
// a preparation for the real call, which reports any failure.
#pragma once

#include "aio/os.hpp"

namespace dscheckpoint::aio {

enum class Mount { other, nfs, smb };

// The kind of mount that holds `path`, which need not exist. On a local disk it costs one stat.
Mount mount_of(const Path& path);
Mount mount_of(Handle handle);

// Whether a call looks for a name or creates it. The server itself tests a name that is created.
enum class Lookup { find, create };

// Makes the next lookup of `path` find what the server has there now. Returns mount_of(path).
Mount refresh_name(const Path& path, Lookup lookup);
// The same, and also makes the next listing of the folder come from the server.
void refresh_listing(const Path& folder);

// For a file on SMB. The client otherwise keeps a closed file open for some seconds, and gives that
// handle to the next open of its path, even if another client has put a new file there.
void close_without_delay(Handle handle);

// For a path on SMB. A removed file keeps its name until its last handle is closed.
bool is_being_removed(const Path& path);

} // namespace dscheckpoint::aio
