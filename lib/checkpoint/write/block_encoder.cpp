#include "checkpoint/write/block_encoder.hpp"

#include "base/numbers.hpp"

namespace dscheckpoint::checkpoint {

void BlockEncoder::write(const PlannedBlock& block, std::size_t index, ShardOutput& output) {
  const std::size_t padded = round_up(block.size_bytes);
  if (gathered_.size() < padded) gathered_ = aio::Buffer(padded);
  // Hash a private copy, so that the checksum matches what is written even if the original changes.
  block_plan_.gather(block, gathered_.bytes());
  const Checksum sum = format::pad_and_checksum(gathered_.bytes(), block.size_bytes);
  format::BlockEntry entry{
      0, block.stream_offset, block.size_bytes, block.size_bytes, format::Codec::raw, sum, sum};
  // The tiered codec is faster than storage. zstd may not be, so it runs only when writes back up.
  const bool encoding = compression_ == Compression::automatic
                            ? format::has_tiered_code(block.dtype) || output.has_backlog()
                            : compression_ == Compression::zstd;
  const aio::Buffer& stored =
      encoding && !output.is_sealed() && encode(block.dtype, entry) ? encoded_ : gathered_;
  output.add(index, entry, stored.bytes().first(round_up(entry.stored_bytes)));
}

bool BlockEncoder::encode(DType dtype, format::BlockEntry& entry) {
  using Effort = format::Encoder::Effort;
  if (!encoder_) encoder_.emplace(compression_ == Compression::zstd ? Effort::small : Effort::fast);
  const std::size_t padded = round_up(entry.decoded_bytes);
  if (encoded_.size() < padded) encoded_ = aio::Buffer(padded);
  // Encoding pays only if it saves a whole page.
  const auto encoded = encoder_->encode(gathered_.bytes().first(entry.decoded_bytes), dtype,
                                        encoded_.bytes().first(padded - limits::page_bytes));
  if (!encoded) return false;
  entry.codec = encoded->codec;
  entry.stored_bytes = static_cast<std::uint32_t>(encoded->size_bytes);
  entry.stored_checksum = format::pad_and_checksum(encoded_.bytes(), encoded->size_bytes);
  return true;
}

} // namespace dscheckpoint::checkpoint
