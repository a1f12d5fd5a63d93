#include "format/segment.hpp"

#include "base/failure.hpp"
#include "format/box.hpp"
#include "format/checksum.hpp"
#include "format/endian.hpp"
#include "format/manifest.hpp"

namespace dscheckpoint::format {
namespace {

// One extent of one piece, as it is stored.
struct SegmentEntry {
  std::uint64_t key_high;
  std::uint32_t key_low;
  std::uint32_t shard_distance; // how far its shard lies before that of the segment
  std::uint64_t offset;
  std::uint64_t size_bytes;

  using Key = std::pair<std::uint64_t, std::uint32_t>;
  [[nodiscard]] Key key() const { return {key_high, key_low}; }
};
static_assert(sizeof(SegmentEntry) == segment_entry_bytes);

SegmentEntry::Key key_of_piece(std::string_view name, const Box& box) {
  Shape numbers{box.shape.size()};
  numbers.insert(numbers.end(), box.start.begin(), box.start.end());
  numbers.insert(numbers.end(), box.shape.begin(), box.shape.end());
  std::string source(numbers.size() * sizeof numbers[0], '\0');
  std::memcpy(source.data(), numbers.data(), source.size());
  const Checksum sum = checksum(bytes_of(source.append(name)));
  return {sum.high, static_cast<std::uint32_t>(sum.low >> 32U)};
}

} // namespace

std::uint64_t segment_bytes(const std::vector<TensorInfo>& tensors) {
  std::uint64_t count = 0;
  for (const TensorInfo& tensor : tensors) {
    for (const Piece& piece : tensor.pieces) {
      count += is_indexed(tensor, piece) ? piece.data.size() : 0;
    }
  }
  return count * segment_entry_bytes;
}

std::string encode_segment(const std::vector<TensorInfo>& tensors, std::uint64_t shard) {
  std::vector<SegmentEntry> entries;
  for (const TensorInfo& tensor : tensors) {
    for (const Piece& piece : tensor.pieces) {
      if (!is_indexed(tensor, piece)) continue;
      const auto [high, low] = key_of_piece(tensor.name, piece.box.value());
      for (const Extent& extent : piece.data) {
        entries.push_back({high, low, static_cast<std::uint32_t>(shard - extent.shard),
                           extent.offset, extent.size_bytes});
      }
    }
  }
  std::ranges::stable_sort(entries, {}, &SegmentEntry::key);
  std::string segment(entries.size() * segment_entry_bytes, '\0');
  std::ranges::copy(std::as_bytes(std::span(entries)),
                    std::as_writable_bytes(std::span(segment)).begin());
  return segment;
}

std::vector<Extent> find_in_segment(std::string_view segment, const Manifest& manifest,
                                    std::uint64_t rank, const TensorInfo& tensor, const Box& cell) {
  const std::size_t count = segment.size() / segment_entry_bytes;
  const auto entry_at = [&](std::size_t index) {
    return load<SegmentEntry>(&bytes_of(segment)[index * segment_entry_bytes]);
  };
  const SegmentEntry::Key key = key_of_piece(tensor.name, cell);
  std::size_t first = 0;
  for (std::size_t end = count; first < end;) {
    const std::size_t middle = first + (end - first) / 2;
    entry_at(middle).key() < key ? first = middle + 1 : end = middle;
  }
  std::vector<Extent> extents;
  for (std::size_t index = first; index < count && entry_at(index).key() == key; ++index) {
    const SegmentEntry entry = entry_at(index);
    extents.push_back({manifest.index.segments[rank].shard - entry.shard_distance, entry.offset,
                       entry.size_bytes});
  }
  amending(
      [&] {
        check_piece_extents(manifest, extents, byte_size(tensor.dtype, cell.shape));
        // Finding the overlap refuses a piece that would split a byte.
        if (element_bits(tensor.dtype) < 8) {
          Overlap::between(cell, whole_box(tensor.shape), tensor.dtype);
        }
      },
      [&](Fault& fault) {
        fault.kind = ErrorKind::damaged;
        fault.cause = text("the index of rank {} is wrong about the piece at {} of tensor {}: {}",
                           rank, shape_text(cell.start), quote(tensor.name), fault.cause);
      });
  return extents;
}

} // namespace dscheckpoint::format
