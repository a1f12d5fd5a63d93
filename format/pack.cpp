#include "format/pack.hpp"

#include "base/numbers.hpp"
#include "base/text.hpp"
#include "format/checksum.hpp"
#include "format/shard.hpp"

#include <algorithm>

namespace dscheckpoint::format {

std::vector<std::byte> encode_pack(std::string_view id, std::string_view copies, ShardInfo& shard) {
  std::vector<std::byte> bytes(shard_header_bytes + round_up(copies.size()) + table_bytes(1));
  const std::span header = std::span(bytes).first(shard_header_bytes);
  const std::span block = std::span(bytes).subspan(header.size(), round_up(copies.size()));
  const std::span table = std::span(bytes).last(table_bytes(1));
  encode_shard_header(id, header);
  std::ranges::copy(bytes_of(copies), block.begin());
  const auto size = static_cast<std::uint32_t>(copies.size());
  const Checksum sum = checksum(block);
  encode_table({{{header.size(), 0, size, size, Codec::raw, sum, sum}}, checksum(header)}, table);
  shard.size_bytes = bytes.size();
  shard.block_count = 1;
  shard.table_checksum = checksum(table);
  return bytes;
}

} // namespace dscheckpoint::format
