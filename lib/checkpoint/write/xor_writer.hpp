// Writing the XOR shard, from which a completely lost shard can be rebuilt.
#pragma once

#include "checkpoint/write/block_plan.hpp"
#include "checkpoint/write/destination.hpp"
#include "format/xor_parity.hpp"
#include "store/manifest.hpp"

namespace dscheckpoint::checkpoint {

// Plans the parity of a save whose shards are `reused` followed by `planned`.
format::ParityPlan plan_parity(std::vector<ShardInfo> reused,
                               const std::vector<PlannedShard>& planned, double share);

// Appends an XOR shard over the shards from `first_shard` on, or does nothing if `plan` covers none
// of them. The shards are read back from storage, so they must all be finished.
void add_xor_shard(aio::Context& context, const Destination& destination,
                   const format::ParityPlan& plan, store::Stored& stored,
                   std::size_t first_shard = 0);

} // namespace dscheckpoint::checkpoint
