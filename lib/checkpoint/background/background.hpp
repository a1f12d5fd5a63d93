// Running a save through a SaveQueue: after the queued saves, or in the background.
#pragma once

#include "checkpoint/background/save_queue.hpp"
#include "checkpoint/save/save.hpp"

namespace dscheckpoint::checkpoint {

using PlanDuties = std::function<Duties()>;

// Both functions throw the unseen failure of an earlier save in the queue. A lone process throws it
// instead of saving. A group saves first, because its ranks notice a failure at different calls,
// and would otherwise keep failing each other's saves.
SaveResult save_after_queue(SaveQueue& queue, const aio::Path& path, const SaveOptions& options,
                            const Contents& contents, const PlanDuties& plan);
PendingSave save_in_background(SaveQueue& queue, const aio::Path& path, const SaveOptions& options,
                               Contents contents, const Deferred& deferred,
                               const PlanDuties& plan = {});

} // namespace dscheckpoint::checkpoint
