// Files as objects: direct I/O, preallocation, alignment and syncs.
#pragma once

#include "store/object.hpp"

namespace dscheckpoint::store {

ObjectStatus status_of_file(const aio::FileStatus& status);
std::shared_ptr<Object> open_file(aio::Context& context, const Path& path, ReadHints hints);
// The same, but a missing file is an OsError.
std::shared_ptr<Object> open_existing_file(aio::Context& context, const Path& path,
                                           ReadHints hints);
std::shared_ptr<ObjectWriter> create_file(aio::Context& context, const Path& path, WriteHints hints,
                                          const aio::VolumeStatus& volume);
std::unique_ptr<Channel> make_file_channel(aio::Context& context, unsigned depth,
                                           std::size_t buffer_bytes);

} // namespace dscheckpoint::store
