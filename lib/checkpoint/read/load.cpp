#include "checkpoint/read/load.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/read/small_files.hpp"
#include "device/copies.hpp"
#include "format/sealed.hpp"

namespace dscheckpoint::checkpoint {
namespace {

// The stream offsets [first, second) that an extent and a block share.
std::pair<std::uint64_t, std::uint64_t> shared_range(const Extent& extent,
                                                     const format::BlockEntry& block) {
  return {std::max(extent.offset, block.stream_offset),
          std::min(extent.offset + extent.size_bytes, block.stream_offset + block.decoded_bytes)};
}

} // namespace

template <class Deliver>
void Load::Want::for_each(std::uint64_t from, std::uint64_t to, Deliver deliver) const {
  const auto clipped = [&](std::uint64_t source, std::uint64_t place, std::uint64_t size) {
    const std::uint64_t begin = std::max(target_offset + place, window.first);
    const std::uint64_t end = std::min(target_offset + place + size, window.second);
    if (begin < end) deliver(source + (begin - target_offset - place), begin, end - begin);
  };
  overlap == nullptr ? clipped(from, from, to - from) : overlap->for_each(from, to, clipped);
}

void Load::add_tensor(const TensorInfo& tensor, const std::optional<Box>& slice,
                      const Target& target, std::uint64_t offset) {
  const TensorInfo& holder = tensor.alias_of ? stored_.manifest.tensors[*tensor.alias_of] : tensor;
  const std::uint64_t size_bytes = byte_size(tensor.dtype, slice ? slice->shape : tensor.shape);
  if (size_bytes > 0 && (offset >= window_.second || offset + size_bytes <= window_.first)) return;
  total_bytes_ += size_bytes;
  if (!slice && holder.pieces.size() == 1 && !holder.pieces.front().box) {
    return add_extents(holder.pieces.front().data, nullptr, target, offset);
  }
  const Box whole = format::whole_box(tensor.shape);
  for (const Piece& piece : holder.pieces) {
    auto overlap = format::Overlap::between(piece.box ? *piece.box : whole, slice ? *slice : whole,
                                            tensor.dtype);
    if (!overlap) continue;
    add_extents(piece.data, &overlaps_.emplace_back(std::move(*overlap)), target, offset,
                slice.has_value());
  }
}

void Load::add_file(const FileInfo& file, const Target& target) {
  if (format::is_small(file)) return small_files_.push_back({&file, &target, window_});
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
                       const Target& target, std::uint64_t offset, bool of_slice) {
  std::uint64_t piece_offset = 0;
  for (const Extent& extent : extents) {
    if (overlap == nullptr || overlap->touches(piece_offset, piece_offset + extent.size_bytes)) {
      jobs_[extent.shard].wants.push_back(
          {extent, piece_offset, overlap, &target, offset, of_slice, window_});
    }
    piece_offset += extent.size_bytes;
  }
}

void Load::run(aio::Context& context) {
  ReadPlan plan{.phase = "load", .total_bytes = total_bytes_};
  for (auto& [shard, job] : jobs_) plan.jobs.emplace_back(shard, &job);
  read_shards(context, stored_, plan);
  for (const auto& [file, target, window] : small_files_) {
    const std::string content = read_small_file(context, stored_, *file);
    const std::uint64_t end = std::min<std::uint64_t>(window.second, content.size());
    if (window.first >= end) continue;
    device::Copies copies;
    copies.write(*target, window.first, bytes_of(content).first(end).subspan(window.first));
    copies.wait();
  }
}

bool Load::Job::takes_much_of(const ShardInfo& shard) const {
  std::uint64_t whole_bytes = 0;
  for (const Want& want : wants) whole_bytes += want.of_slice ? 0 : want.extent.size_bytes;
  return whole_bytes >= shard.size_bytes / 4;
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
      const std::uint64_t to = from + (end - begin);
      bool wanted = want.overlap == nullptr || want.overlap->touches(from, to);
      if (wanted && want.window.second != UINT64_MAX) {
        wanted = false;
        want.for_each(from, to, [&](auto... /*range*/) { wanted = true; });
      }
      if (wanted) needed[static_cast<std::size_t>(block - blocks.begin())].push_back(&want);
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
  device::Copies copies;
  for (const Want* want : served_[position]) {
    const auto [begin, end] = shared_range(want->extent, block);
    const std::span bytes = content.subspan(begin - block.stream_offset, end - begin);
    const std::uint64_t from = want->piece_offset + (begin - want->extent.offset);
    want->for_each(from, from + bytes.size(), [&](auto source, auto target, auto size) {
      copies.write(*want->target, target, bytes.subspan(source - from, size));
      delivered += size;
    });
  }
  copies.wait();
  return delivered;
}

} // namespace dscheckpoint::checkpoint
