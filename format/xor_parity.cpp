#include "format/xor_parity.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "format/checksum.hpp"
#include "format/parity.hpp"
#include "format/shard.hpp"

#include <algorithm>

namespace dscheckpoint::format {

std::vector<Unit> units_of(std::span<const ShardInfo> shards) {
  std::vector<Unit> units;
  for (std::size_t index = 0; index < shards.size(); ++index) {
    const std::optional<SealedPart>& part = shards[index].sealed;
    if (!part || part->offset == 0) units.push_back({index});
    ++units.back().shard_count;
    units.back().size_bytes += shards[index].size_bytes;
  }
  return units;
}

ParityPlan plan_parity(std::span<const ShardInfo> shards, double share) {
  const std::vector<Unit> units = units_of(shards);
  double total = 0;
  for (const Unit& unit : units) total += static_cast<double>(unit.size_bytes);
  constexpr double slack = 1.02; // so that 25% covers one of four shards that are nearly equal
  ParityPlan plan;
  for (const Unit& unit : units) {
    const bool is_affordable = static_cast<double>(unit.size_bytes) <= slack * share * total &&
                               unit.size_bytes <= limits::max_blocks_per_shard * xor_block_bytes;
    if (is_affordable) plan.xor_bytes = std::max(plan.xor_bytes, unit.size_bytes);
  }
  plan.own_share =
      plan.xor_bytes == 0
          ? share
          : std::max(least_parity_share, share - static_cast<double>(plan.xor_bytes) / total);
  return plan;
}

std::uint64_t xor_row_bytes(const ShardInfo& shard) {
  return shard.size_bytes - shard_header_bytes - table_bytes(shard.block_count);
}

std::optional<std::size_t> xor_shard_for(const Manifest& manifest, std::size_t shard) {
  for (std::size_t index = shard; index < manifest.shards.size(); ++index) {
    const std::optional<XorParity>& sum = manifest.shards[index].xor_parity;
    if (!sum) continue;
    const bool covers =
        index == shard || std::ranges::binary_search(sum->covers, index - shard, std::greater());
    return covers ? std::optional(index) : std::nullopt;
  }
  return std::nullopt;
}

void check_xor_parity(const Manifest& manifest) {
  std::uint64_t since = 0; // shards since the last one of this kind
  for (std::size_t index = 0; index < manifest.shards.size(); ++index, ++since) {
    const ShardInfo& shard = manifest.shards[index];
    if (!shard.xor_parity) continue;
    const std::uint64_t row_bytes = xor_row_bytes(shard);
    bool is_possible = from_hex(shard.xor_parity->id) && !shard.sealed && row_bytes > 0 &&
                       shard.block_count == divide_up(row_bytes, xor_block_bytes);
    std::uint64_t before = since + 1;
    for (const std::uint64_t distance : shard.xor_parity->covers) {
      is_possible = is_possible && distance > 0 && distance < std::exchange(before, distance) &&
                    manifest.shards[index - distance].size_bytes <= row_bytes;
    }
    if (!is_possible) refuse("{} cannot be the XOR of the shards that it names", shard.name);
    since = UINT64_MAX;
  }
}

} // namespace dscheckpoint::format
