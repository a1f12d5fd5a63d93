// Reading objects in ranges, many at a time.
#pragma once

#include "store/bucket/folder.hpp"

namespace dscheckpoint::store::bucket {

ObjectStatus status_of(const Head& head);
std::shared_ptr<Object> open_download(const Folder& folder, std::string_view name, ReadHints hints);
std::unique_ptr<Channel> make_download_channel(aio::Context& context, unsigned depth,
                                               std::size_t buffer_bytes);

} // namespace dscheckpoint::store::bucket
