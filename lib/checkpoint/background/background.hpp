// A save's way through a SaveQueue.
#pragma once

#include "checkpoint/background/save_queue.hpp"
#include "checkpoint/distributed/save.hpp"

namespace dscheckpoint::checkpoint {

using PlanDuties = std::function<Duties()>;

// Both throw the failure of an earlier save in the queue. One process throws it in place of saving.
// A group saves first: its ranks notice a failure at different calls, and would otherwise go on
// failing each other's saves.
SaveResult save_after_queue(SaveQueue& queue, const aio::Path& path, const SaveOptions& options,
                            const Contents& contents, const PlanDuties& plan);
PendingSave save_in_background(SaveQueue& queue, const aio::Path& path, const SaveOptions& options,
                               Contents contents, const Deferred& deferred,
                               const PlanDuties& plan = {});

} // namespace dscheckpoint::checkpoint
