#include "format/shard.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "format/checksum.hpp"
#include "format/endian.hpp"

#include <algorithm>

namespace dscheckpoint::format {
namespace {

constexpr std::size_t entry_bytes = 64;
constexpr std::size_t trailer_bytes = 32;

void store_checksum(std::byte* place, const Checksum& value) {
  store(place, value.low);
  store(place + 8, value.high);
}

Checksum load_checksum(const std::byte* place) {
  return {.high = load<std::uint64_t>(place + 8), .low = load<std::uint64_t>(place)};
}

BlockEntry decode_entry(const std::byte* entry) {
  const auto codec = load<std::uint64_t>(entry + 24);
  if (codec > static_cast<std::uint64_t>(last_codec)) {
    malformed("a block has the unknown codec {}", codec);
  }
  const BlockEntry block{.file_offset = load<std::uint64_t>(entry),
                         .stream_offset = load<std::uint64_t>(entry + 8),
                         .stored_bytes = load<std::uint32_t>(entry + 16),
                         .decoded_bytes = load<std::uint32_t>(entry + 20),
                         .codec = static_cast<Codec>(codec),
                         .stored_checksum = load_checksum(entry + 32),
                         .decoded_checksum = load_checksum(entry + 48)};
  check_limit("a block's size", block.decoded_bytes, limits::max_block_bytes);
  const bool consistent = block.codec == Codec::raw
                              ? block.stored_bytes == block.decoded_bytes &&
                                    block.stored_checksum == block.decoded_checksum
                              : block.stored_bytes <= block.decoded_bytes;
  if (block.stored_bytes == 0 || !consistent) malformed("a block's entry contradicts itself");
  return block;
}

void check_file_is_tiled(const std::vector<BlockEntry>& blocks, std::uint64_t table_offset) {
  std::vector<std::pair<std::uint64_t, std::uint64_t>> ranges;
  ranges.reserve(blocks.size());
  for (const BlockEntry& block : blocks) {
    ranges.emplace_back(block.file_offset, round_up(block.stored_bytes));
  }
  std::ranges::sort(ranges);
  ranges.emplace_back(table_offset, 0);
  std::uint64_t expected = shard_header_bytes;
  for (const auto& [offset, size] : ranges) {
    if (offset != expected) malformed("the blocks overlap or leave a gap at byte {}", expected);
    expected += size;
  }
}

// The blocks of a sealed file are its bytes, in their order.
void check_is_plain(const BlockTable& table, const SealedPart& part) {
  const bool plain = std::ranges::all_of(table.blocks, [](const BlockEntry& block) {
    return block.codec == Codec::raw &&
           block.file_offset == shard_header_bytes + block.stream_offset;
  });
  if (!plain || table.stream_bytes() != part.size_bytes) {
    malformed("the blocks are not those of a sealed file");
  }
}

} // namespace

void encode_shard_header(std::string_view id, std::span<std::byte> page) {
  std::ranges::fill(page, std::byte{0});
  std::ranges::copy(bytes_of(shard_header_magic), page.begin());
  store(&page[8], format_version);
  std::ranges::copy(bytes_of(id), page.begin() + 16);
}

std::uint64_t table_bytes(std::uint64_t block_count) {
  return round_up(block_count * entry_bytes + trailer_bytes);
}

void encode_table(const BlockTable& table, std::span<std::byte> out) {
  std::ranges::fill(out, std::byte{0});
  std::byte* entry = out.data();
  for (const BlockEntry& block : table.blocks) {
    store(entry, block.file_offset);
    store(entry + 8, block.stream_offset);
    store(entry + 16, block.stored_bytes);
    store(entry + 20, block.decoded_bytes);
    store(entry + 24, static_cast<std::uint64_t>(block.codec));
    store_checksum(entry + 32, block.stored_checksum);
    store_checksum(entry + 48, block.decoded_checksum);
    entry += entry_bytes;
  }
  std::byte* trailer = out.last(trailer_bytes).data();
  store_checksum(trailer, table.header_checksum);
  store<std::uint64_t>(trailer + 16, table.blocks.size());
  std::ranges::copy(bytes_of(shard_trailer_magic), trailer + 24);
}

BlockTable decode_table(std::span<const std::byte> bytes, const ShardInfo& shard) {
  if (checksum(bytes) != shard.table_checksum) {
    malformed("checksum mismatch in the block table: it is damaged, or this is another shard");
  }
  if (shard.block_count > limits::max_blocks_per_shard ||
      bytes.size() != table_bytes(shard.block_count) || bytes.size() > shard.size_bytes) {
    malformed("the block table has the wrong size");
  }
  const std::span trailer = bytes.last(trailer_bytes);
  if (load<std::uint64_t>(&trailer[16]) != shard.block_count ||
      !std::ranges::equal(trailer.subspan(24), bytes_of(shard_trailer_magic))) {
    malformed("the block table has the wrong trailer");
  }
  BlockTable table{.header_checksum = load_checksum(trailer.data())};
  table.blocks.reserve(shard.block_count);
  for (std::size_t i = 0; i < shard.block_count; ++i) {
    const BlockEntry block = decode_entry(&bytes[i * entry_bytes]);
    if (block.stream_offset != table.stream_bytes()) malformed("block {} is out of sequence", i);
    table.blocks.push_back(block);
  }
  check_file_is_tiled(table.blocks, shard.size_bytes - bytes.size());
  if (shard.sealed) check_is_plain(table, *shard.sealed);
  return table;
}

std::pair<std::size_t, std::size_t> BlockTable::blocks_of(const Extent& extent) const {
  if (!fits(extent.offset, extent.size_bytes, stream_bytes())) {
    malformed("the manifest names bytes past the end of this shard's blocks");
  }
  const auto count_up_to = [&](std::uint64_t offset) {
    return static_cast<std::size_t>(
        std::ranges::upper_bound(blocks, offset, {}, &BlockEntry::stream_offset) - blocks.begin());
  };
  return {count_up_to(extent.offset) - 1, count_up_to(extent.offset + extent.size_bytes - 1)};
}

Checksum pad_and_checksum(std::span<std::byte> buffer, std::size_t size_bytes) {
  const std::span padded = buffer.first(round_up(size_bytes));
  std::ranges::fill(padded.subspan(size_bytes), std::byte{0});
  return checksum(padded);
}

std::span<const std::byte> BlockOpener::open(const BlockEntry& block,
                                             std::span<const std::byte> stored,
                                             std::span<std::byte> room) {
  if (checksum(stored) != block.stored_checksum) malformed("checksum mismatch");
  if (block.codec == Codec::raw) return stored.first(block.decoded_bytes);
  if (!decoder_) decoder_.emplace();
  const std::span buffer = room.first(round_up(block.decoded_bytes));
  const std::span out = buffer.first(block.decoded_bytes);
  decoder_->decode(block.codec, stored.first(block.stored_bytes), out);
  if (pad_and_checksum(buffer, out.size()) != block.decoded_checksum) {
    malformed("checksum mismatch after decoding");
  }
  return out;
}

} // namespace dscheckpoint::format
