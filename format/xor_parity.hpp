// Parity across shards. Those that it covers are laid end to end and cut into rows, and its one row
// is their XOR. So any loss that is no longer than a row can be worked out.
#pragma once

#include "dscheckpoint/manifest.hpp"

#include <span>

namespace dscheckpoint::format {

inline constexpr std::uint64_t xor_block_bytes = std::uint64_t{1} << 20;

// What can be lost at once: a shard, or the shards of one sealed file.
struct Unit {
  std::size_t first_shard = 0;
  std::size_t shard_count = 0;
  std::uint64_t size_bytes = 0;
};
std::vector<Unit> units_of(std::span<const ShardInfo> shards);

// How a share of parity is divided.
struct ParityPlan {
  std::uint64_t xor_bytes = 0; // the units up to this size are covered; 0 if there are none
  double own_share = 0;        // what is left for each shard's own parity
};
ParityPlan plan_parity(std::span<const ShardInfo> shards, double share);

std::uint64_t xor_row_bytes(const ShardInfo& shard);
// The index of the shard whose row can bring back this one, which may be itself.
std::optional<std::size_t> xor_shard_for(const Manifest& manifest, std::size_t shard);
void check_xor_parity(const Manifest& manifest); // refuses what cannot be

} // namespace dscheckpoint::format
