// Arithmetic on sizes.
#pragma once

#include "dscheckpoint/limits.hpp"

#include <cstdint>

namespace dscheckpoint {

constexpr std::uint64_t divide_up(std::uint64_t value, std::uint64_t unit) {
  return value / unit + (value % unit == 0 ? 0 : 1);
}

constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit = limits::page_bytes) {
  return divide_up(value, unit) * unit;
}

constexpr std::uint64_t round_down(std::uint64_t value, std::uint64_t unit = limits::page_bytes) {
  return value - value % unit;
}

// Whether [offset, offset + size) lies within [0, limit), without overflowing.
constexpr bool fits(std::uint64_t offset, std::uint64_t size, std::uint64_t limit) {
  return offset <= limit && size <= limit - offset;
}

} // namespace dscheckpoint
