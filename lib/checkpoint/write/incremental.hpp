// Incremental saves: taking over the shards of a base checkpoint that hold unchanged blocks.
#pragma once

#include "checkpoint/write/block_plan.hpp"
#include "checkpoint/write/destination.hpp"

namespace dscheckpoint::checkpoint {

// Clones each shard of `base` that verifies and at least half of whose bytes are still wanted, and
// returns the clones, which are the transaction's first shards. Blocks found in a clone are
// assigned to it and removed from `blocks`. A problem with the base is recorded as a warning or a
// fallback, and the affected blocks stay in `blocks` to be written.
std::vector<ShardInfo> reuse_shards(aio::Context& context, const Destination& destination,
                                    const BlockPlan& block_plan, const aio::Path& base,
                                    std::vector<PlannedBlock*>& blocks, bool with_parity = false);

} // namespace dscheckpoint::checkpoint
