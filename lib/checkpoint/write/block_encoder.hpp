// From a planned block to the bytes that are stored, with or without a codec.
#pragma once

#include "checkpoint/write/block_plan.hpp"
#include "format/shard.hpp"

namespace dscheckpoint::checkpoint {

// Each worker has one.
class BlockEncoder {
public:
  BlockEncoder(const BlockPlan& block_plan, Compression compression)
      : block_plan_(block_plan), compression_(compression) {}

  // Fills `buffer` up to a whole page, and returns the block's entry without its offset.
  // `storage_is_behind` says that time spent on encoding would delay no write.
  format::BlockEntry fill(const PlannedBlock& block, std::span<std::byte> buffer,
                          bool storage_is_behind);

private:
  [[nodiscard]] format::BlockEntry fill_raw(const PlannedBlock& block,
                                            std::span<std::byte> buffer) const;
  format::BlockEntry fill_encoded(const PlannedBlock& block, std::span<std::byte> buffer);

  const BlockPlan& block_plan_;
  Compression compression_;
  std::optional<format::Encoder> encoder_;
  std::vector<std::byte> gathered_;
};

} // namespace dscheckpoint::checkpoint
