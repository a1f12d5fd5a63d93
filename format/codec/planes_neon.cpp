#include "format/codec/planes.hpp"

#if defined(__aarch64__) && defined(__ARM_NEON)
#include <arm_neon.h>

#include <cstdint>

namespace dscheckpoint::format {

std::size_t split_planes_neon(unsigned width, const std::byte* elements, std::size_t count,
                              std::byte* const* planes) {
  std::size_t i = 0;
  const auto put = [&](unsigned plane, uint8x16_t bytes) {
    vst1q_u8(reinterpret_cast<std::uint8_t*>(planes[plane] + i), bytes);
  };
  const auto put_rotated = [&](uint8x16_t low, uint8x16_t high) {
    put(width - 2, vsriq_n_u8(vshlq_n_u8(low, 1), high, 7));
    put(width - 1, vsriq_n_u8(vshlq_n_u8(high, 1), low, 7));
  };
  for (; i + 16 <= count; i += 16) {
    const auto* from = reinterpret_cast<const std::uint8_t*>(elements + i * width);
    if (width == 2) {
      const uint8x16x2_t bytes = vld2q_u8(from);
      put_rotated(bytes.val[0], bytes.val[1]);
      continue;
    }
    const uint8x16x4_t bytes = vld4q_u8(from);
    put(0, bytes.val[0]);
    put(1, bytes.val[1]);
    put_rotated(bytes.val[2], bytes.val[3]);
  }
  return i;
}

std::size_t join_planes_neon(unsigned width, const std::byte* const* planes, std::size_t count,
                             std::byte* elements) {
  std::size_t i = 0;
  const auto get = [&](unsigned plane) {
    return vld1q_u8(reinterpret_cast<const std::uint8_t*>(planes[plane] + i));
  };
  for (; i + 16 <= count; i += 16) {
    auto* to = reinterpret_cast<std::uint8_t*>(elements + i * width);
    const uint8x16_t low = vsliq_n_u8(vshrq_n_u8(get(width - 2), 1), get(width - 1), 7);
    const uint8x16_t high = vsliq_n_u8(vshrq_n_u8(get(width - 1), 1), get(width - 2), 7);
    if (width == 2) {
      const uint8x16x2_t bytes{{low, high}};
      vst2q_u8(to, bytes);
    } else {
      const uint8x16x4_t bytes{{get(0), get(1), low, high}};
      vst4q_u8(to, bytes);
    }
  }
  return i;
}

} // namespace dscheckpoint::format

#else

namespace dscheckpoint::format {

std::size_t split_planes_neon(unsigned, const std::byte*, std::size_t, std::byte* const*) {
  return 0;
}
std::size_t join_planes_neon(unsigned, const std::byte* const*, std::size_t, std::byte*) {
  return 0;
}

} // namespace dscheckpoint::format

#endif
