#include "checkpoint/read/load.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"

namespace dscheckpoint::checkpoint {
namespace {

// The stream offsets [first, second) that an extent and a block share.
std::pair<std::uint64_t, std::uint64_t> shared_range(const Extent& extent,
                                                     const format::BlockEntry& block) {
  return {std::max(extent.offset, block.stream_offset),
          std::min(extent.offset + extent.size_bytes, block.stream_offset + block.decoded_bytes)};
}

} // namespace

void Load::add_tensor(const TensorInfo& tensor, const std::optional<Box>& slice,
                      const Target& target, std::uint64_t offset) {
  const TensorInfo& holder = tensor.alias_of ? stored_.manifest.tensors[*tensor.alias_of] : tensor;
  total_bytes_ += byte_size(tensor.dtype, slice ? slice->shape : tensor.shape);
  if (!slice && holder.pieces.size() == 1 && !holder.pieces.front().box) {
    return add_extents(holder.pieces.front().data, nullptr, target, offset);
  }
  const Box whole = format::whole_box(tensor.shape);
  for (const Piece& piece : holder.pieces) {
    auto overlap = format::Overlap::between(piece.box ? *piece.box : whole, slice ? *slice : whole,
                                            tensor.dtype);
    if (!overlap) continue;
    add_extents(piece.data, &overlaps_.emplace_back(std::move(*overlap)), target, offset);
  }
}

void Load::add_file(const FileInfo& file, const Target& target) {
  add_extents(file.data, nullptr, target, 0);
  std::uint64_t offset = 0;
  for (const Extent& extent : file.data) offset += extent.size_bytes;
  total_bytes_ += offset;
  for (const std::size_t index : file.tensors) {
    const TensorInfo& tensor = stored_.manifest.tensors[index];
    add_tensor(tensor, std::nullopt, target, offset);
    offset += byte_size(tensor.dtype, tensor.shape);
  }
}

void Load::add_extents(const std::vector<Extent>& extents, const format::Overlap* overlap,
                       const Target& target, std::uint64_t offset) {
  std::uint64_t piece_offset = 0;
  for (const Extent& extent : extents) {
    if (overlap == nullptr || overlap->touches(piece_offset, piece_offset + extent.size_bytes)) {
      jobs_[extent.shard].wants.push_back({extent, piece_offset, overlap, &target, offset});
    }
    piece_offset += extent.size_bytes;
  }
}

void Load::run(aio::Context& context) {
  ReadPlan plan{.phase = "load", .total_bytes = total_bytes_};
  for (auto& [shard, job] : jobs_) plan.jobs.emplace_back(shard, &job);
  read_shards(context, stored_, plan);
}

std::vector<std::size_t> Load::Job::choose(const format::BlockTable& table) {
  std::map<std::size_t, std::vector<const Want*>> needed;
  const std::vector<format::BlockEntry>& blocks = table.blocks;
  for (const Want& want : wants) {
    const Extent& extent = want.extent;
    if (!fits(extent.offset, extent.size_bytes, table.stream_bytes())) {
      malformed("the manifest names bytes past the end of this shard's blocks");
    }
    auto block =
        std::ranges::upper_bound(blocks, extent.offset, {}, &format::BlockEntry::stream_offset) - 1;
    for (; block != blocks.end(); ++block) {
      const auto [begin, end] = shared_range(extent, *block);
      if (begin >= end) break;
      const std::uint64_t from = want.piece_offset + (begin - extent.offset);
      if (want.overlap == nullptr || want.overlap->touches(from, from + (end - begin))) {
        needed[static_cast<std::size_t>(block - blocks.begin())].push_back(&want);
      }
    }
  }
  std::vector<std::size_t> chosen;
  for (auto& [block, served] : needed) {
    chosen.push_back(block);
    served_.push_back(std::move(served));
  }
  return chosen;
}

std::uint64_t Load::Job::take(std::size_t position, const format::BlockEntry& block,
                              std::span<const std::byte> content) {
  std::uint64_t delivered = 0;
  for (const Want* want : served_[position]) {
    const auto [begin, end] = shared_range(want->extent, block);
    const std::span bytes = content.subspan(begin - block.stream_offset, end - begin);
    const std::uint64_t from = want->piece_offset + (begin - want->extent.offset);
    const auto deliver = [&](std::uint64_t source, std::uint64_t target, std::uint64_t size) {
      want->target->write(want->target_offset + target, bytes.subspan(source - from, size));
      delivered += size;
    };
    if (want->overlap == nullptr) {
      deliver(from, from, bytes.size());
    } else {
      want->overlap->for_each(from, from + bytes.size(), deliver);
    }
  }
  return delivered;
}

} // namespace dscheckpoint::checkpoint
