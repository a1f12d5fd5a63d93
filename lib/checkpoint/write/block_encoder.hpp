// Turning a planned block into the bytes that are stored, with or without a codec.
#pragma once

#include "checkpoint/write/shard_output.hpp"

namespace dscheckpoint::checkpoint {

// Gathers, hashes and compresses blocks. Each worker has its own encoder, with its own buffers.
class BlockEncoder {
public:
  BlockEncoder(const BlockPlan& block_plan, Compression compression)
      : block_plan_(block_plan), compression_(compression) {}

  // Encodes `block` and adds it to `output`. `index` is the block's position in its shard.
  void write(const PlannedBlock& block, std::size_t index, ShardOutput& output);

private:
  // Compresses `gathered_` into `encoded_`, and updates `entry`. Returns false, with `entry`
  // unchanged, if that would not save a page.
  bool encode(DType dtype, format::BlockEntry& entry);

  const BlockPlan& block_plan_;
  Compression compression_;
  std::optional<format::Encoder> encoder_;
  aio::Buffer gathered_;
  aio::Buffer encoded_;
};

} // namespace dscheckpoint::checkpoint
