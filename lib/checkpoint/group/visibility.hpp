// Making sure that the ranks which write to one place see each other's files there. `place` is the
// store of `directory`. Both functions throw ErrorKind::incomplete after the group's timeout.
#pragma once

#include "checkpoint/group/coordinator.hpp"
#include "store/store.hpp"

#include <map>

namespace dscheckpoint::checkpoint {

// Waits until rank 0 sees each object with its size. The other ranks' objects are durable, but this
// machine may see them late, or may not share their folder at all.
void await_objects(Coordinator& coordinator, const CallId& call, const store::Place& directory,
                   store::Store& place, std::map<std::string, std::uint64_t> unseen);

// Waits until this rank sees the pending marker of rank 0's save `id`. Ranks that communicate
// through a key-value store have no other proof that they share the destination.
void await_marker(Coordinator& coordinator, const store::Place& directory, store::Store& place,
                  const std::string& id);

} // namespace dscheckpoint::checkpoint
