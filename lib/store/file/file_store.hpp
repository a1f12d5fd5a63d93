// The Store for a folder of a mounted file system.
#pragma once

#include "store/commits.hpp"
#include "store/store.hpp"

namespace dscheckpoint::store {

std::unique_ptr<Store> open_file_store(aio::Context& context, const Place& folder);
std::unique_ptr<Commits> open_file_commits(aio::Context& context, const Place& folder);

} // namespace dscheckpoint::store
