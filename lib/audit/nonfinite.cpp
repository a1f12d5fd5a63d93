#include "audit/nonfinite.hpp"

#include "audit/sweep.hpp"

#include <algorithm>

namespace dscheckpoint::auditing {
namespace {

void add_to(NonfiniteCount& total, const NonfiniteCount& part) {
  total.nan_count += part.nan_count;
  total.inf_count += part.inf_count;
}

std::vector<NonfiniteTensor> list_nonfinite(const std::vector<TensorInfo>& tensors,
                                            const std::vector<NonfiniteCount>& counts) {
  std::vector<NonfiniteTensor> found;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorInfo& tensor = tensors[i];
    const auto [nan_count, inf_count] = counts[tensor.alias_of.value_or(i)];
    if (nan_count + inf_count == 0) continue;
    found.push_back({tensor.name, tensor.dtype,
                     element_count(tensor.dtype, byte_size(tensor.dtype, tensor.shape)), nan_count,
                     inf_count});
  }
  std::ranges::sort(found, {}, &NonfiniteTensor::name);
  return found;
}

} // namespace

BlockScan::BlockScan(const Manifest& manifest, const AddIndexed& add_indexed)
    : stretches_(manifest.shards.size()), counts_(manifest.tensors.size()) {
  std::vector<std::uint64_t> positions(counts_.size());
  const auto add = [&](std::size_t tensor, const Piece& piece) {
    if (!can_be_nonfinite(tensors_[tensor].dtype)) return;
    for (const Extent& extent : piece.data) {
      stretches_[extent.shard].push_back(
          {extent.offset, extent.offset + extent.size_bytes, 0, tensor, positions[tensor]});
      positions[tensor] += extent.size_bytes;
    }
  };
  for (const TensorInfo& tensor : manifest.tensors) {
    tensors_.push_back({tensor.name, tensor.dtype, tensor.shape, {}, tensor.alias_of});
    for (const Piece& piece : tensor.pieces) add(tensors_.size() - 1, piece);
  }
  if (add_indexed) add_indexed(add);
  for (std::vector<Stretch>& stretches : stretches_) {
    std::ranges::sort(stretches, {}, &Stretch::begin);
    std::uint64_t furthest = 0;
    for (Stretch& each : stretches) each.furthest_end = furthest = std::max(furthest, each.end);
  }
}

void BlockScan::see(std::size_t shard, std::uint64_t offset, std::span<const std::byte> content) {
  const std::vector<Stretch>& stretches = stretches_[shard];
  const std::uint64_t block_end = offset + content.size();
  for (auto stretch = std::ranges::upper_bound(stretches, offset, {}, &Stretch::furthest_end);
       stretch != stretches.end() && stretch->begin < block_end; ++stretch) {
    const std::uint64_t begin = std::max(stretch->begin, offset);
    const std::uint64_t end = std::min(stretch->end, block_end);
    if (begin >= end) continue;
    scan(stretch->tensor, stretch->position + (begin - stretch->begin),
         content.subspan(begin - offset, end - begin));
  }
}

void BlockScan::scan(std::size_t tensor, std::uint64_t position, std::span<const std::byte> bytes) {
  const DType dtype = tensors_[tensor].dtype;
  const std::size_t width = element_bits(dtype) / 8;
  const std::size_t head = std::min<std::size_t>((width - position % width) % width, bytes.size());
  const std::size_t body = (bytes.size() - head) / width * width;
  const NonfiniteCount count = count_nonfinite(dtype, bytes.subspan(head, body));
  if (body == bytes.size() && count.nan_count + count.inf_count == 0) return;
  const std::lock_guard lock(mutex_);
  add_to(counts_[tensor], count);
  gather(tensor, position, bytes.first(head));
  gather(tensor, position + head + body, bytes.subspan(head + body));
}

void BlockScan::gather(std::size_t tensor, std::uint64_t position,
                       std::span<const std::byte> part) {
  if (part.empty()) return;
  const DType dtype = tensors_[tensor].dtype;
  const std::size_t width = element_bits(dtype) / 8;
  const auto entry = fragments_.try_emplace({tensor, position / width}).first;
  Fragment& fragment = entry->second;
  std::ranges::copy(part, fragment.bytes.data() + position % width);
  fragment.size_bytes += part.size();
  if (fragment.size_bytes < width) return;
  add_to(counts_[tensor], count_nonfinite(dtype, std::span(fragment.bytes).first(width)));
  fragments_.erase(entry);
}

std::vector<NonfiniteTensor> BlockScan::result() const { return list_nonfinite(tensors_, counts_); }

std::vector<NonfiniteTensor> scan_tensors(Session& session, TensorSet& set) {
  const std::vector<TensorInfo>& tensors = set.tensors();
  std::vector<SweepItem> items;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (set.holder(i) == i && can_be_nonfinite(tensors[i].dtype)) items.push_back({Cut{i}});
  }
  std::vector<NonfiniteCount> counts(tensors.size());
  std::mutex mutex;
  sweep(session, "scan", {&set}, items, [&](const Chunk& chunk) {
    const std::size_t tensor = items[chunk.item][0].tensor;
    const NonfiniteCount count = count_nonfinite(tensors[tensor].dtype, chunk.bytes[0]);
    const std::lock_guard lock(mutex);
    add_to(counts[tensor], count);
  });
  return list_nonfinite(tensors, counts);
}

} // namespace dscheckpoint::auditing
