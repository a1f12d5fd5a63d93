#include "format/codec/planes.hpp"

#include "format/endian.hpp"

#include <cstdint>

namespace dscheckpoint::format {

void split_planes_portable(unsigned width, const std::byte* elements, std::size_t first,
                           std::size_t count, std::byte* const* planes) {
  for (unsigned low = 0; low < width; low += 2) {
    const int turn = low + 2 == width ? 1 : 0;
    std::byte* low_plane = planes[low];
    std::byte* high_plane = planes[low + 1];
    for (std::size_t i = first; i < count; ++i) {
      const std::uint16_t half = std::rotl(load<std::uint16_t>(elements + i * width + low), turn);
      low_plane[i] = static_cast<std::byte>(half & 0xFFU);
      high_plane[i] = static_cast<std::byte>(half >> 8U);
    }
  }
}

void join_planes_portable(unsigned width, const std::byte* const* planes, std::size_t first,
                          std::size_t count, std::byte* elements) {
  for (unsigned low = 0; low < width; low += 2) {
    const int turn = low + 2 == width ? 1 : 0;
    const std::byte* low_plane = planes[low];
    const std::byte* high_plane = planes[low + 1];
    for (std::size_t i = first; i < count; ++i) {
      const auto half = static_cast<std::uint16_t>(std::to_integer<unsigned>(high_plane[i]) << 8U |
                                                   std::to_integer<unsigned>(low_plane[i]));
      store(elements + i * width + low, std::rotr(half, turn));
    }
  }
}

void split_planes(unsigned width, const std::byte* elements, std::size_t count,
                  std::byte* const* planes, InstructionSet set) {
  const std::size_t done =
      set == InstructionSet::avx512 ? split_planes_avx512(width, elements, count, planes)
      : set == InstructionSet::avx2 ? split_planes_avx2(width, elements, count, planes)
      : set == InstructionSet::neon ? split_planes_neon(width, elements, count, planes)
                                    : 0;
  split_planes_portable(width, elements, done, count, planes);
}

void join_planes(unsigned width, const std::byte* const* planes, std::size_t count,
                 std::byte* elements, InstructionSet set) {
  const std::size_t done =
      set == InstructionSet::avx512 ? join_planes_avx512(width, planes, count, elements)
      : set == InstructionSet::avx2 ? join_planes_avx2(width, planes, count, elements)
      : set == InstructionSet::neon ? join_planes_neon(width, planes, count, elements)
                                    : 0;
  join_planes_portable(width, planes, done, count, elements);
}

} // namespace dscheckpoint::format
