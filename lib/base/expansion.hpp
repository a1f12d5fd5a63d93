// Views are stored by value, so a broadcast or overlapping one can turn a few bytes into terabytes.
#pragma once

#include "dscheckpoint/limits.hpp"

#include <algorithm>
#include <cstdint>

namespace dscheckpoint {

// The most that views of `held_bytes` of memory may take once their repeats are written out.
constexpr std::uint64_t max_expanded_bytes(std::uint64_t held_bytes) {
  constexpr std::uint64_t allowance_bytes = std::uint64_t{16} << 30;
  constexpr std::uint64_t growth = 64;
  return allowance_bytes + growth * std::min(held_bytes, limits::max_total_bytes / growth);
}

// Refuses views that take more than that.
void check_expansion(std::uint64_t size_bytes, std::uint64_t held_bytes);

} // namespace dscheckpoint
