// A shard's header and block table, and the checksums of a block.
#pragma once

#include "dscheckpoint/limits.hpp"
#include "dscheckpoint/manifest.hpp"
#include "format/codec/codec.hpp"

namespace dscheckpoint::format {

inline constexpr std::string_view shard_header_magic = "DSCKSHRD";  // a shard's first bytes
inline constexpr std::string_view shard_trailer_magic = "DSCKTABL"; // and its last
inline constexpr std::size_t shard_header_bytes = limits::page_bytes;

struct BlockEntry {
  std::uint64_t file_offset = 0;
  std::uint64_t stream_offset = 0;
  std::uint32_t stored_bytes = 0; // without the padding
  std::uint32_t decoded_bytes = 0;
  Codec codec = Codec::raw;
  // Each is of the bytes padded with zeros to a whole page, so they are equal for a raw block.
  Checksum stored_checksum;
  Checksum decoded_checksum;
};

struct BlockTable {
  std::vector<BlockEntry> blocks; // in stream order
  Checksum header_checksum;

  [[nodiscard]] std::uint64_t stream_bytes() const {
    return blocks.empty() ? 0 : blocks.back().stream_offset + blocks.back().decoded_bytes;
  }
  // Returns the indexes [first, second) of the blocks that hold an extent, which is not empty.
  // Throws ErrorKind::damaged if it reaches past the stream.
  [[nodiscard]] std::pair<std::size_t, std::size_t> blocks_of(const Extent& extent) const;
};

// The stream offsets [first, second) that an extent and a block share.
inline std::pair<std::uint64_t, std::uint64_t> shared_range(const Extent& extent,
                                                            const BlockEntry& block) {
  return {std::max(extent.offset, block.stream_offset),
          std::min(extent.offset + extent.size_bytes, block.stream_offset + block.decoded_bytes)};
}

void encode_shard_header(std::string_view id, std::span<std::byte> page);

std::uint64_t table_bytes(std::uint64_t block_count); // whole pages, at the end of the shard
void encode_table(const BlockTable& table, std::span<std::byte> out);
// Throws ErrorKind::damaged unless this is the table that `shard` names, and its blocks tile both
// the stream and the file between the header and the table.
BlockTable decode_table(std::span<const std::byte> bytes, const ShardInfo& shard);

// Pads the first `size_bytes` of `buffer` with zeros to a whole page, and returns their checksum.
Checksum pad_and_checksum(std::span<std::byte> buffer, std::size_t size_bytes);

// Turns stored blocks into checked content. It belongs to one thread.
class BlockOpener {
public:
  // `stored` includes the padding. The result lies in it, or for an encoded block in `room`, which
  // must hold the content in whole pages. Throws ErrorKind::damaged.
  std::span<const std::byte> open(const BlockEntry& block, std::span<const std::byte> stored,
                                  std::span<std::byte> room);

private:
  std::optional<Decoder> decoder_;
};

} // namespace dscheckpoint::format
