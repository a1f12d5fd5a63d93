// Adding the shard that brings back any other that is lost whole.
#pragma once

#include "checkpoint/write/block_plan.hpp"
#include "checkpoint/write/destination.hpp"
#include "format/xor_parity.hpp"
#include "store/manifest.hpp"

namespace dscheckpoint::checkpoint {

// For a save whose shards are `reused` and then `planned`.
format::ParityPlan plan_parity(std::vector<ShardInfo> reused,
                               const std::vector<PlannedShard>& planned, double share);

// It covers shards from `first_shard` on, and adds nothing if the plan covers none of those. It
// reads them back from storage, so all must be finished.
void add_xor_shard(aio::Context& context, const Destination& destination,
                   const format::ParityPlan& plan, store::Stored& stored,
                   std::size_t first_shard = 0);

} // namespace dscheckpoint::checkpoint
