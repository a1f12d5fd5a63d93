// Moving and deleting the objects of a damaged checkpoint in a bucket. A bucket cannot rename, and
// the usual copy and deletion both need a checkpoint that passes its checks.
#pragma once

#include "store/manifest.hpp"

namespace dscheckpoint::checkpoint {

// Copies every object that lies directly in `from`, byte for byte, and then removes the originals.
// After a failure, each object is in at least one of the two places.
void move_objects(aio::Context& context, const store::Place& from, const store::Place& to);
// Removes every object that lies directly in `place`. An object that stays causes a warning.
void remove_objects(aio::Context& context, const store::Place& place);

} // namespace dscheckpoint::checkpoint
