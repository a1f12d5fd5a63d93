#include "checkpoint/write/block_encoder.hpp"

#include "base/numbers.hpp"
#include "format/checksum.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {

format::BlockEntry BlockEncoder::fill(const PlannedBlock& block, std::span<std::byte> buffer,
                                      bool storage_is_behind) {
  const bool encoding = compression_ == Compression::automatic ? storage_is_behind
                                                               : compression_ == Compression::zstd;
  return encoding ? fill_encoded(block, buffer) : fill_raw(block, buffer);
}

// The checksum is of the private copy that is written, whatever happens to the original.
format::BlockEntry BlockEncoder::fill_raw(const PlannedBlock& block,
                                          std::span<std::byte> buffer) const {
  block_plan_.gather(block, buffer);
  const Checksum sum = format::pad_and_checksum(buffer, block.size_bytes);
  return {0, block.stream_offset, block.size_bytes, block.size_bytes, format::Codec::raw, sum, sum};
}

format::BlockEntry BlockEncoder::fill_encoded(const PlannedBlock& block,
                                              std::span<std::byte> buffer) {
  if (!encoder_) {
    using Effort = format::Encoder::Effort;
    encoder_.emplace(compression_ == Compression::zstd ? Effort::small : Effort::fast);
    gathered_.resize(buffer.size());
  }
  format::BlockEntry entry = fill_raw(block, gathered_);
  const std::span content = std::span(gathered_).first(block.size_bytes);
  // Encoding pays only if it saves a whole page.
  const std::size_t padded = round_up(content.size());
  const auto encoded =
      encoder_->encode(content, block.dtype, buffer.first(padded - limits::page_bytes));
  if (!encoded) {
    std::copy_n(gathered_.begin(), padded, buffer.begin());
    return entry;
  }
  entry.codec = encoded->codec;
  entry.stored_bytes = static_cast<std::uint32_t>(encoded->size_bytes);
  entry.stored_checksum = format::pad_and_checksum(buffer, encoded->size_bytes);
  return entry;
}

} // namespace dscheckpoint::checkpoint
