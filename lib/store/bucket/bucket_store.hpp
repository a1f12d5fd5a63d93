// The Store and the Commits of a place in a bucket.
#pragma once

#include "store/bucket/bucket.hpp"
#include "store/registry.hpp"

namespace dscheckpoint::store::bucket {

void check_url(const Path& url); // refuses one that is malformed or holds credentials
Driver driver_of(Opener opener);

} // namespace dscheckpoint::store::bucket
