#include "checkpoint/write/block_plan.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "device/copies.hpp"
#include "format/shard.hpp"

#include <algorithm>
#include <utility>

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

std::uint64_t PlannedShard::raw_bytes() const {
  std::uint64_t total = format::shard_header_bytes + format::table_bytes(blocks.size());
  for (const PlannedBlock* block : blocks) total += round_up(block->size_bytes);
  return total;
}

BlockPlan::BlockPlan(const ManifestBuilder& builder, std::size_t block_bytes)
    : block_bytes_(block_bytes) {
  for (const SealedItems& file : builder.sealed) add_sealed(file, block_bytes);
  bool shared_block_open = false;
  std::uint32_t largest = 0;
  for (const Item& item : builder.items) {
    const std::uint64_t size = item.data->size_bytes();
    const bool small = size < block_bytes / 4;
    for (std::uint64_t done = 0; done < size;) {
      const auto part =
          static_cast<std::uint32_t>(std::min<std::uint64_t>(size - done, block_bytes));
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

void BlockPlan::add_sealed(const SealedItems& file, std::size_t block_bytes) {
  std::uint64_t total = 0;
  for (const Item& item : file.items) {
    for (std::uint64_t done = 0; done < item.data->size_bytes();) {
      if (total % block_bytes == 0) blocks_.push_back({.first_segment = segments_.size()});
      PlannedBlock& block = blocks_.back();
      const auto part = static_cast<std::uint32_t>(
          std::min<std::uint64_t>(item.data->size_bytes() - done, block_bytes - block.size_bytes));
      segments_.push_back({&item, done, block.size_bytes, part});
      ++block.segment_count;
      block.size_bytes += part;
      done += part;
      total += part;
    }
  }
  sealed_.push_back({file.path, total, blocks_.size()});
}

std::vector<PlannedBlock*> BlockPlan::unsealed_blocks() {
  std::vector<PlannedBlock*> blocks;
  for (std::size_t i = sealed_.empty() ? 0 : sealed_.back().end_block; i < blocks_.size(); ++i) {
    blocks.push_back(&blocks_[i]);
  }
  return blocks;
}

void BlockPlan::place_sealed(const std::function<std::uint64_t(std::uint64_t)>& part_bytes,
                             std::uint64_t first_number, std::vector<PlannedShard>& shards) {
  std::size_t next = 0;
  for (const SealedFile& file : sealed_) {
    std::vector<PlannedBlock*> blocks;
    for (; next < file.end_block; ++next) blocks.push_back(&blocks_[next]);
    place_file({.path = *file.path, .file_bytes = file.size_bytes}, blocks,
               part_bytes(file.size_bytes), first_number, shards);
  }
}

void place_file(SealedPart part, const std::vector<PlannedBlock*>& blocks,
                std::uint64_t shard_bytes, std::uint64_t first_number,
                std::vector<PlannedShard>& shards) {
  const std::size_t first = shards.size();
  place_in_shards(blocks, shard_bytes, first_number, shards);
  if (blocks.empty()) shards.push_back({first_number + first});
  for (PlannedShard& shard : std::span(shards).subspan(first)) {
    part.offset += std::exchange(part.size_bytes, 0);
    for (const PlannedBlock* block : shard.blocks) part.size_bytes += block->size_bytes;
    shard.sealed = part;
  }
}

void BlockPlan::gather(const PlannedBlock& block, std::span<std::byte> out) const {
  const std::span parts = segments(block);
  std::size_t filled = 0;
  device::Copies copies;
  for (std::size_t first = 0, last = 0; first < parts.size(); first = ++last) {
    while (last + 1 < parts.size() && adjoin(parts[last], parts[last + 1])) ++last;
    const Segment& start = parts[first];
    std::ranges::fill(out.subspan(filled, start.block_offset - filled), std::byte{0});
    filled = parts[last].block_offset + parts[last].size_bytes;
    const std::span range = out.subspan(start.block_offset, filled - start.block_offset);
    const Data& data = *start.item->data;
    if (first == last) {
      copies.read(data, start.item_offset, range);
    } else {
      copies.read(*data.source(), data.source_offset() + start.item_offset, range);
    }
  }
  copies.wait();
}

void BlockPlan::name_contents(const PlannedBlock& block, Fault& fault) const {
  for (const Segment& segment : segments(block)) {
    if (segment.item->name == nullptr) continue;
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

Extent BlockPlan::append(const Item& item, std::uint64_t shard_bytes, std::uint64_t first_number,
                         std::vector<PlannedShard>& shards) {
  const std::uint64_t size = item.data->size_bytes();
  std::uint64_t start = 0;
  if (!shards.empty() && !shards.back().sealed) {
    const std::vector<PlannedBlock*>& blocks = shards.back().blocks;
    start = blocks.back()->stream_offset + blocks.back()->size_bytes;
    const std::uint64_t count = blocks.size() + divide_up(size, block_bytes_);
    if (!fits(start, size, shard_bytes) || count > limits::max_blocks_per_shard) start = 0;
  }
  if (start == 0) shards.push_back({first_number + shards.size()});
  PlannedShard& shard = shards.back();
  for (std::uint64_t done = 0; done < size; done += block_bytes_) {
    const auto part =
        static_cast<std::uint32_t>(std::min<std::uint64_t>(size - done, block_bytes_));
    appended_.push_back({segments_.size(), 1, part, item.dtype, shard.number, start + done});
    segments_.push_back({&item, done, 0, part});
    shard.blocks.push_back(&appended_.back());
  }
  return {shard.number, start, size};
}

void place_in_shards(const std::vector<PlannedBlock*>& blocks, std::uint64_t shard_bytes,
                     std::uint64_t first_number, std::vector<PlannedShard>& shards) {
  std::uint64_t filled = 0;
  for (PlannedBlock* block : blocks) {
    if (filled == 0 || filled + block->size_bytes > shard_bytes ||
        shards.back().blocks.size() == limits::max_blocks_per_shard) {
      shards.push_back({first_number + shards.size()});
      filled = 0;
    }
    block->shard = shards.back().number;
    block->stream_offset = filled;
    filled += block->size_bytes;
    shards.back().blocks.push_back(block);
  }
  check_limit("the shard count", first_number + shards.size(), limits::max_shards);
}

} // namespace dscheckpoint::checkpoint
