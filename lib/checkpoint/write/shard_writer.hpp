// Distributing the blocks of a save among workers, which encode and write them.
#pragma once

#include "checkpoint/write/block_plan.hpp"
#include "checkpoint/write/destination.hpp"

namespace dscheckpoint::checkpoint {

// Returns once every shard is durable.
std::vector<ShardInfo> write_shards(aio::Context& context, const Destination& destination,
                                    const BlockPlan& block_plan,
                                    const std::vector<PlannedShard>& shards,
                                    const SaveOptions& options);

} // namespace dscheckpoint::checkpoint
