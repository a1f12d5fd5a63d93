// Which bytes go into which block, and which blocks into which shard. No I/O.
#pragma once

#include "checkpoint/write/manifest_builder.hpp"

#include <deque>
#include <functional>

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
  DType dtype = DType::u8; // the dtype of the largest segment
  // Where the block is stored, once that is decided.
  std::uint64_t shard = 0;
  std::uint64_t stream_offset = 0;
};

struct PlannedShard {
  std::uint64_t number = 0;
  std::vector<PlannedBlock*> blocks;
  std::optional<SealedPart> sealed = std::nullopt; // `name` is filled in when writing

  [[nodiscard]] std::uint64_t raw_bytes() const; // the shard's size with no block compressed
};

// A large item has blocks of its own, so that it is cut in the same places from save to save and
// each block holds one dtype. Small items share blocks, each aligned to its element size. A sealed
// file is simply cut into full blocks.
class BlockPlan {
public:
  BlockPlan(const ManifestBuilder& builder, std::size_t block_bytes);

  [[nodiscard]] std::vector<PlannedBlock*> unsealed_blocks();
  // Appends the sealed files' shards to `shards`. `part_bytes` returns how many bytes of a file of
  // the given size one shard may cover.
  void place_sealed(const std::function<std::uint64_t(std::uint64_t file_bytes)>& part_bytes,
                    std::uint64_t first_number, std::vector<PlannedShard>& shards);
  [[nodiscard]] std::span<const Segment> segments(const PlannedBlock& block) const {
    return std::span(segments_).subspan(block.first_segment, block.segment_count);
  }

  void gather(const PlannedBlock& block, std::span<std::byte> out) const;
  void name_contents(const PlannedBlock& block, Fault& fault) const;
  // Fills in each item's extents. Call it once every block has been assigned to a shard.
  void record_extents() const;
  // Gives one more item blocks of its own, after record_extents(), and returns where it will lie.
  // That is at the end of the last of `shards` if it fits there, and otherwise in a new one.
  Extent append(const Item& item, std::uint64_t shard_bytes, std::uint64_t first_number,
                std::vector<PlannedShard>& shards);

private:
  struct SealedFile {
    const std::string* path;
    std::uint64_t size_bytes;
    std::size_t end_block;
  };

  void add_sealed(const SealedItems& file, std::size_t block_bytes);

  std::size_t block_bytes_;
  std::vector<Segment> segments_;
  std::vector<PlannedBlock> blocks_; // the blocks of sealed files come first
  std::vector<SealedFile> sealed_;
  std::deque<PlannedBlock> appended_;
};

// Assigns `blocks` to new shards of at most `shard_bytes`, which are appended to `shards`.
// `first_number` is the shard number of `shards[0]`.
void place_in_shards(const std::vector<PlannedBlock*>& blocks, std::uint64_t shard_bytes,
                     std::uint64_t first_number, std::vector<PlannedShard>& shards);
// Like place_in_shards(), for the blocks of the sealed file that `part` names.
void place_file(SealedPart part, const std::vector<PlannedBlock*>& blocks,
                std::uint64_t shard_bytes, std::uint64_t first_number,
                std::vector<PlannedShard>& shards);

} // namespace dscheckpoint::checkpoint
