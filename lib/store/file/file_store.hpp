// The Store for a folder of a mounted file system.
#pragma once

#include "store/store.hpp"

namespace dscheckpoint::store {

std::unique_ptr<Store> open_file_store(aio::Context& context, const Path& directory);

} // namespace dscheckpoint::store
