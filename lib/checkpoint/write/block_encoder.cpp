#include "checkpoint/write/block_encoder.hpp"

#include "base/numbers.hpp"

#include <cstring>

namespace dscheckpoint::checkpoint {

// The checksum is of the private copy that is written, whatever happens to the original.
format::BlockEntry BlockEncoder::gather(const PlannedBlock& block,
                                        std::span<std::byte> buffer) const {
  block_plan_.gather(block, buffer);
  const Checksum sum = format::pad_and_checksum(buffer, block.size_bytes);
  return {0, block.stream_offset, block.size_bytes, block.size_bytes, format::Codec::raw, sum, sum};
}

void BlockEncoder::write(const PlannedBlock& block, std::size_t index, ShardOutput& output) {
  // The tiered code outruns storage. zstd may not, so it gets only the time that storage leaves.
  const bool encoding = compression_ == Compression::automatic
                            ? format::has_tiered_code(block.dtype) || output.has_backlog()
                            : compression_ == Compression::zstd;
  const std::size_t padded = round_up(block.size_bytes);
  if (!encoding) {
    return output.add(index, padded, [&](std::span<std::byte> out) { return gather(block, out); });
  }
  using Effort = format::Encoder::Effort;
  if (!encoder_) encoder_.emplace(compression_ == Compression::zstd ? Effort::small : Effort::fast);
  if (gathered_.size() < padded) {
    gathered_ = aio::Buffer(padded);
    encoded_ = aio::Buffer(padded);
  }
  format::BlockEntry entry = gather(block, gathered_.bytes());
  // Encoding pays only if it saves a whole page.
  const auto encoded = encoder_->encode(gathered_.bytes().first(block.size_bytes), block.dtype,
                                        encoded_.bytes().first(padded - limits::page_bytes));
  if (encoded) {
    entry.codec = encoded->codec;
    entry.stored_bytes = static_cast<std::uint32_t>(encoded->size_bytes);
    entry.stored_checksum = format::pad_and_checksum(encoded_.bytes(), encoded->size_bytes);
  }
  output.add(index, round_up(entry.stored_bytes), [&](std::span<std::byte> out) {
    std::memcpy(out.data(), (encoded ? encoded_ : gathered_).data(), out.size());
    return entry;
  });
}

} // namespace dscheckpoint::checkpoint
