// From a planned block to the bytes that are stored, with or without a codec.
#pragma once

#include "checkpoint/write/shard_output.hpp"

namespace dscheckpoint::checkpoint {

// Each worker has one.
class BlockEncoder {
public:
  BlockEncoder(const BlockPlan& block_plan, Compression compression)
      : block_plan_(block_plan), compression_(compression) {}

  // Adds the block, which has this index in its shard, to `output`.
  void write(const PlannedBlock& block, std::size_t index, ShardOutput& output);

private:
  // From `gathered_` to `encoded_`. Returns false, with `entry` as it was, if that does not pay.
  bool encode(DType dtype, format::BlockEntry& entry);

  const BlockPlan& block_plan_;
  Compression compression_;
  std::optional<format::Encoder> encoder_;
  aio::Buffer gathered_;
  aio::Buffer encoded_;
};

} // namespace dscheckpoint::checkpoint
