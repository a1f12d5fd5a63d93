#include "checkpoint/write/shard_output.hpp"

#include "base/numbers.hpp"
#include "format/checksum.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {

ShardOutput::ShardOutput(const Destination& destination, const PlannedShard& planned,
                         Settings settings)
    : transaction_(destination.transaction), name_(destination.shard_name(planned.number)),
      part_(planned.sealed),
      sealed_(std::move(settings.sealed)), table_{std::vector<format::BlockEntry>(
                                               planned.blocks.size())} {
  const std::uint64_t raw_bytes = planned.raw_bytes();
  const auto on_failure = [this, tell = std::move(settings.on_failure)](const Fault& fault) {
    tell(fault, blocks_lost_by(fault));
  };
  const store::WriteHints hints{true, raw_bytes, settings.raw, settings.depth, on_failure};
  writer_ = transaction_.create(name_, part_ ? store::WriteHints() : hints);

  std::vector<std::byte> header(format::shard_header_bytes);
  format::encode_shard_header(settings.header_id.empty() ? transaction_.id() : settings.header_id,
                              header);
  table_.header_checksum = format::checksum(header);
  writer_->append(header);
  if (settings.parity > 0) {
    parity_.emplace(format::ParityShape::plan(settings.parity, raw_bytes));
    parity_->coder.add(0, header);
  }
}

// Returns the blocks that overlap the failed write, or every block if the fault has no range or its
// range reaches the table.
std::vector<std::size_t> ShardOutput::blocks_lost_by(const Fault& fault) {
  const std::uint64_t begin = fault.offset.value_or(0);
  const std::uint64_t end = fault.bytes_expected ? begin + *fault.bytes_expected : UINT64_MAX;
  const std::lock_guard lock(mutex_);
  std::vector<std::size_t> lost;
  for (std::size_t index = 0; index < table_.blocks.size(); ++index) {
    const format::BlockEntry& block = table_.blocks[index];
    if (end > table_offset_ || !fault.offset ||
        (block.file_offset < end && block.file_offset + block.stored_bytes > begin)) {
      lost.push_back(index);
    }
  }
  return lost;
}

void ShardOutput::add(std::size_t index, format::BlockEntry entry,
                      std::span<const std::byte> stored) {
  const auto note_place = [&](std::uint64_t offset) {
    entry.file_offset = offset;
    const std::lock_guard lock(mutex_);
    table_.blocks[index] = entry;
  };
  if (part_) {
    note_place(format::shard_header_bytes + entry.stream_offset);
    if (sealed_)
      sealed_->add(part_->offset + entry.stream_offset, stored.first(entry.stored_bytes));
  } else {
    writer_->append(stored, note_place);
  }
  if (parity_) parity_->coder.add(entry.file_offset, stored);
}

ShardInfo ShardOutput::finish() {
  const aio::Buffer table(format::table_bytes(table_.blocks.size()));
  format::encode_table(table_, table.bytes());
  std::uint64_t offset = writer_->append(table.bytes(), [&](std::uint64_t place) {
    const std::lock_guard lock(mutex_);
    table_offset_ = place;
  });
  if (part_) {
    offset += round_up(part_->size_bytes);
    if (sealed_) part_->name = sealed_->name();
  }
  ShardInfo info{name_, offset + table.size(), table_.blocks.size(),
                 format::checksum(table.bytes())};
  info.sealed = part_;
  info.tiered = std::ranges::find(table_.blocks, format::Codec::tiered,
                                  &format::BlockEntry::codec) != table_.blocks.end();
  if (parity_) {
    parity_->coder.add(offset, table.bytes());
    parity_->write(*transaction_.create(format::parity_name(name_), {.bulk = true}), info);
  }
  writer_->finish();
  if (sealed_) sealed_->finish_part(part_->size_bytes);
  return info;
}

} // namespace dscheckpoint::checkpoint
