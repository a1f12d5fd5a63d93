#include "checkpoint/write/shard_output.hpp"

#include "base/numbers.hpp"
#include "format/checksum.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {

ShardOutput::ShardOutput(const Destination& destination, const PlannedShard& blocks,
                         Settings settings)
    : transaction_(destination.transaction),
      name_(destination.shard_name(blocks.front()->shard)), table_{std::vector<format::BlockEntry>(
                                                                blocks.size())} {
  store::WriteHints hints{
      .bulk = true, .exact = settings.raw, .on_failure = std::move(settings.on_failure)};
  const bool aligning = settings.raw && transaction_.traits().prefers_aligned_writes;
  const std::size_t filler_bytes = aligning ? add_filler(blocks, settings.block_bytes, hints) : 0;
  const aio::Buffer start(format::shard_header_bytes + filler_bytes);
  std::uint64_t raw_bytes = start.size() + format::table_bytes(table_.blocks.size());
  for (const PlannedBlock* block : blocks) raw_bytes += round_up(block->size_bytes);
  hints.most_bytes = raw_bytes;
  writer_ = transaction_.create(name_, std::move(hints));

  const std::span header = start.bytes().first(format::shard_header_bytes);
  format::encode_shard_header(transaction_.id(), header);
  table_.header_checksum = format::checksum(header);
  writer_->append(start.bytes());
  if (settings.parity > 0) {
    parity_.emplace(format::ParityShape::plan(settings.parity, raw_bytes));
    parity_->coder.add(0, start.bytes());
  }
}

// The header would keep every write from lying at a multiple of its size. So in a large shard a
// block of zeros, which no extent names, fills the header up to a whole block. Returns its size.
std::size_t ShardOutput::add_filler(const PlannedShard& blocks, std::size_t block_bytes,
                                    store::WriteHints& hints) {
  constexpr std::uint64_t fewest_whole_blocks = 128; // which keeps the filler under 1%
  const auto whole_count = static_cast<std::uint64_t>(std::ranges::count(
      blocks, block_bytes, [](const PlannedBlock* block) { return round_up(block->size_bytes); }));
  const auto size = static_cast<std::uint32_t>(block_bytes - format::shard_header_bytes);
  if (size == 0 || whole_count < fewest_whole_blocks ||
      blocks.size() == limits::max_blocks_per_shard) {
    return 0;
  }
  hints.aligned_bytes = block_bytes;
  hints.aligned_count = 1 + whole_count;
  const PlannedBlock& last = *blocks.back();
  const Checksum sum = format::checksum(std::vector<std::byte>(size));
  table_.blocks.push_back({format::shard_header_bytes, last.stream_offset + last.size_bytes, size,
                           size, format::Codec::raw, sum, sum});
  return size;
}

void ShardOutput::add(store::Channel& channel, std::size_t index, const format::BlockEntry& entry,
                      std::span<std::byte> padded, store::Channel::Callback written) {
  const std::uint64_t offset = channel.append(writer_, padded, std::move(written));
  table_.blocks[index] = entry;
  table_.blocks[index].file_offset = offset;
  if (parity_) parity_->coder.add(offset, padded);
}

ShardInfo ShardOutput::finish() {
  const aio::Buffer table(format::table_bytes(table_.blocks.size()));
  format::encode_table(table_, table.bytes());
  const std::uint64_t offset = writer_->append(table.bytes());
  ShardInfo info{name_, offset + table.size(), table_.blocks.size(),
                 format::checksum(table.bytes())};
  info.tiered = std::ranges::find(table_.blocks, format::Codec::tiered,
                                  &format::BlockEntry::codec) != table_.blocks.end();
  if (parity_) {
    parity_->coder.add(offset, table.bytes());
    parity_->write(*transaction_.create(format::parity_name(name_), {.bulk = true}), info);
  }
  writer_->finish();
  return info;
}

} // namespace dscheckpoint::checkpoint
