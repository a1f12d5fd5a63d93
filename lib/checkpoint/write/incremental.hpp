// Incremental saves: taking over the shards of a base checkpoint that hold unchanged blocks.
#pragma once

#include "checkpoint/write/block_plan.hpp"
#include "checkpoint/write/destination.hpp"

namespace dscheckpoint::checkpoint {

// Clones, as the transaction's first shards, those of `base` that are mostly still wanted and
// that check out byte for byte. The blocks found in them get their places and leave `blocks`.
// Whatever is wrong with the base is a warning or a fallback, and its blocks are then written
// afresh.
std::vector<ShardInfo> reuse_shards(aio::Context& context, const Destination& destination,
                                    const BlockPlan& block_plan, const aio::Path& base,
                                    std::vector<PlannedBlock*>& blocks, bool with_parity = false);

} // namespace dscheckpoint::checkpoint
