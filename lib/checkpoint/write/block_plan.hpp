// Which bytes go into which block, and which blocks into which shard. No I/O.
#pragma once

#include "checkpoint/write/manifest_builder.hpp"

namespace dscheckpoint::checkpoint {

// The part of an item that lies in one block.
struct Segment {
  const Item* item;
  std::uint64_t item_offset;
  std::uint32_t block_offset;
  std::uint32_t size_bytes;
};

struct PlannedBlock {
  std::size_t first_segment = 0;
  std::size_t segment_count = 0;
  std::uint32_t size_bytes = 0;
  DType dtype = DType::u8; // that of its largest segment
  // Where the block is stored, once that is decided.
  std::uint64_t shard = 0;
  std::uint64_t stream_offset = 0;
};

// A large item has blocks of its own, so that it is cut in the same places from save to save and
// each block holds one dtype. Small items share blocks, each aligned to its element size.
class BlockPlan {
public:
  BlockPlan(const std::vector<Item>& items, std::size_t block_bytes);

  [[nodiscard]] std::vector<PlannedBlock>& blocks() { return blocks_; }
  [[nodiscard]] std::span<const Segment> segments(const PlannedBlock& block) const {
    return std::span(segments_).subspan(block.first_segment, block.segment_count);
  }

  void gather(const PlannedBlock& block, std::span<std::byte> out) const;
  void name_contents(const PlannedBlock& block, Fault& fault) const;
  void record_extents() const; // in each item, once every block has its place

private:
  std::vector<Segment> segments_;
  std::vector<PlannedBlock> blocks_;
};

using PlannedShard = std::vector<PlannedBlock*>;

// Deals `blocks` into shards of at most `shard_bytes`, numbered from `first_number`.
std::vector<PlannedShard> place_in_shards(const std::vector<PlannedBlock*>& blocks,
                                          std::uint64_t shard_bytes, std::uint64_t first_number);

} // namespace dscheckpoint::checkpoint
