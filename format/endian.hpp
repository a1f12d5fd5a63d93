// Little-endian integers in byte buffers. The caller has checked the bounds.
#pragma once

#include <bit>
#include <cstddef>
#include <cstring>

namespace dscheckpoint::format {

static_assert(std::endian::native == std::endian::little && sizeof(std::size_t) == 8,
              "dscheckpoint needs a 64-bit little-endian machine");

template <class Integer> Integer load(const std::byte* place) {
  Integer value{};
  std::memcpy(&value, place, sizeof value);
  return value;
}

template <class Integer> void store(std::byte* place, Integer value) {
  std::memcpy(place, &value, sizeof value);
}

} // namespace dscheckpoint::format
