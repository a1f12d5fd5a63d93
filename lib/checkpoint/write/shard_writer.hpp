// The write pipeline: gather, encode, hash and write blocks, then finish each shard.
#pragma once

#include "checkpoint/write/block_plan.hpp"
#include "store/file/transaction.hpp"

namespace dscheckpoint::checkpoint {

struct WritePlan {
  std::vector<PlannedShard> shards;
  Compression compression = Compression::none;
  aio::VolumeStatus volume;
  double parity = 0; // as in SaveOptions
};

// Returns once every shard is written, synced and closed.
std::vector<ShardInfo> write_shards(aio::Context& context, Transaction& transaction,
                                    const BlockPlan& block_plan, const WritePlan& plan);

} // namespace dscheckpoint::checkpoint
