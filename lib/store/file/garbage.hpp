// Store::delete_checkpoint(), collect_saves() and collect_leftover(), for a folder.
#pragma once

#include "store/commits.hpp"

namespace dscheckpoint::store {

void delete_from_folder(aio::Context& context, const Place& directory);
void collect_folder(aio::Context& context, const Place& directory, Collection& collection);
void collect_leftover(aio::Context& context, const Path& path, Collection& collection);

} // namespace dscheckpoint::store
