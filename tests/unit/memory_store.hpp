// A Store that works as a bucket does: flat keys, no rename, link or lock, objects that appear
// whole when they are finished, and a commit that is one conditional put.
#pragma once

#include "store/registry.hpp"

namespace dscheckpoint::testing {

// A new, empty place under memory://.
std::filesystem::path new_memory_place();

} // namespace dscheckpoint::testing
