#include "checkpoint/write/block_plan.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

// Whether one read of their common source yields both segments.
bool adjoin(const Segment& first, const Segment& second) {
  const Data& one = *first.item->data;
  const Data& other = *second.item->data;
  return one.source() != nullptr && one.source() == other.source() &&
         first.block_offset + first.size_bytes == second.block_offset &&
         one.source_offset() + first.item_offset + first.size_bytes ==
             other.source_offset() + second.item_offset;
}

} // namespace

BlockPlan::BlockPlan(const std::vector<Item>& items, std::size_t block_bytes) {
  bool shared_block_open = false;
  std::uint32_t largest = 0;
  for (const Item& item : items) {
    const std::uint64_t size = item.data->size_bytes();
    const bool small = size < block_bytes / 4;
    for (std::uint64_t done = 0; done < size;) {
      const auto part = static_cast<std::uint32_t>(std::min(size - done, block_bytes));
      std::uint64_t start = 0;
      if (small && shared_block_open) {
        start = round_up(blocks_.back().size_bytes, divide_up(element_bits(item.dtype), 8));
      }
      if (start == 0 || start + part > block_bytes) {
        blocks_.push_back({.first_segment = segments_.size()});
        start = largest = 0;
      }
      PlannedBlock& block = blocks_.back();
      segments_.push_back({&item, done, static_cast<std::uint32_t>(start), part});
      ++block.segment_count;
      block.size_bytes = static_cast<std::uint32_t>(start + part);
      if (part > largest) block.dtype = item.dtype;
      largest = std::max(largest, part);
      done += part;
    }
    shared_block_open = small;
  }
}

void BlockPlan::gather(const PlannedBlock& block, std::span<std::byte> out) const {
  const std::span parts = segments(block);
  std::size_t filled = 0;
  for (std::size_t first = 0, last = 0; first < parts.size(); first = ++last) {
    while (last + 1 < parts.size() && adjoin(parts[last], parts[last + 1])) ++last;
    const Segment& start = parts[first];
    std::ranges::fill(out.subspan(filled, start.block_offset - filled), std::byte{0});
    filled = parts[last].block_offset + parts[last].size_bytes;
    const std::span range = out.subspan(start.block_offset, filled - start.block_offset);
    const Data& data = *start.item->data;
    if (first == last) {
      data.read(start.item_offset, range);
    } else {
      data.source()->read(data.source_offset() + start.item_offset, range);
    }
  }
}

void BlockPlan::name_contents(const PlannedBlock& block, Fault& fault) const {
  for (const Segment& segment : segments(block)) {
    std::vector<std::string>& names = segment.item->is_file ? fault.files : fault.tensors;
    if (names.empty() || names.back() != *segment.item->name) names.push_back(*segment.item->name);
  }
}

void BlockPlan::record_extents() const {
  for (const PlannedBlock& block : blocks_) {
    for (const Segment& segment : segments(block)) {
      std::vector<Extent>& extents = *segment.item->extents;
      const std::uint64_t offset = block.stream_offset + segment.block_offset;
      if (extents.empty() || extents.back().shard != block.shard ||
          extents.back().offset + extents.back().size_bytes != offset) {
        extents.push_back({block.shard, offset, 0});
      }
      extents.back().size_bytes += segment.size_bytes;
    }
  }
}

std::vector<PlannedShard> place_in_shards(const std::vector<PlannedBlock*>& blocks,
                                          std::uint64_t shard_bytes, std::uint64_t first_number) {
  std::vector<PlannedShard> shards;
  std::uint64_t filled = 0;
  for (PlannedBlock* block : blocks) {
    if (shards.empty() || filled + block->size_bytes > shard_bytes ||
        shards.back().size() == limits::max_blocks_per_shard) {
      shards.emplace_back();
      filled = 0;
    }
    block->shard = first_number + shards.size() - 1;
    block->stream_offset = filled;
    filled += block->size_bytes;
    shards.back().push_back(block);
  }
  check_limit("the shard count", first_number + shards.size(), limits::max_shards);
  return shards;
}

} // namespace dscheckpoint::checkpoint
