#include "format/codec/tier.hpp"

#if defined(__aarch64__) && defined(__ARM_NEON)
#include <arm_neon.h>

#include <bit>
#include <cstdint>

namespace dscheckpoint::format {
namespace {

const std::uint8_t* in(const std::byte* place) {
  return reinterpret_cast<const std::uint8_t*>(place);
}
std::uint8_t* out(std::byte* place) { return reinterpret_cast<std::uint8_t*>(place); }

// Appends those of eight values that are marked with 0xFF.
std::byte* keep_marked(uint8x8_t values, uint8x8_t marked, std::byte* rest) {
  const unsigned mask = vaddv_u8(vand_u8(marked, vcreate_u8(0x8040'2010'0804'0201)));
  vst1_u8(out(rest), vtbl1_u8(values, vld1_u8(set_bits.positions[mask])));
  return rest + std::popcount(mask);
}

// Gives the bytes that are marked with 0xFF the next values of `rest`, and zeroes the others.
uint8x16_t spread(uint8x16_t marked, const std::byte*& rest) {
  const uint8x16_t zeros = vdupq_n_u8(0);
  // A running sum makes the n-th mark -n, whose complement is its index in `rest`.
  uint8x16_t sums = vaddq_u8(marked, vextq_u8(zeros, marked, 15));
  sums = vaddq_u8(sums, vextq_u8(zeros, sums, 14));
  sums = vaddq_u8(sums, vextq_u8(zeros, sums, 12));
  sums = vaddq_u8(sums, vextq_u8(zeros, sums, 8));
  const uint8x16_t values = vqtbl1q_u8(vld1q_u8(in(rest)), vmvnq_u8(vandq_u8(sums, marked)));
  rest += static_cast<std::uint8_t>(-vgetq_lane_u8(sums, 15));
  return values;
}

} // namespace

std::size_t pack_tier_neon(const std::byte* values, std::size_t groups, const std::byte* symbols,
                           std::byte* codes, std::byte* rest) {
  const uint8x16_t first = vld1q_dup_u8(in(symbols));
  const uint8x16_t second = vld1q_dup_u8(in(symbols + 1));
  const uint8x16_t third = vld1q_dup_u8(in(symbols + 2));
  std::byte* end = rest;
  const auto pack_half = [&](uint8x16_t packed, std::uint8_t low_bit) {
    const uint8x16_t half = vld1q_u8(in(values));
    values += 16;
    const uint8x16_t is_third = vceqq_u8(half, third);
    const uint8x16_t low = vorrq_u8(vceqq_u8(half, first), is_third);
    const uint8x16_t high = vorrq_u8(vceqq_u8(half, second), is_third);
    const uint8x16_t passed = vmvnq_u8(vorrq_u8(low, high));
    end = keep_marked(vget_low_u8(half), vget_low_u8(passed), end);
    end = keep_marked(vget_high_u8(half), vget_high_u8(passed), end);
    const uint8x16_t bit = vdupq_n_u8(low_bit);
    return vorrq_u8(packed, vorrq_u8(vandq_u8(low, bit), vandq_u8(high, vaddq_u8(bit, bit))));
  };
  for (; groups > 0; --groups, codes += group_code_bytes) {
    uint8x16_t left = vdupq_n_u8(0);
    uint8x16_t right = left;
    for (unsigned low_bit = 1; low_bit < 256; low_bit *= 4) {
      left = pack_half(left, static_cast<std::uint8_t>(low_bit));
      right = pack_half(right, static_cast<std::uint8_t>(low_bit));
    }
    vst1q_u8(out(codes), left);
    vst1q_u8(out(codes + 16), right);
  }
  return static_cast<std::size_t>(end - rest);
}

std::size_t unpack_tier_neon(const std::byte* codes, std::size_t groups, const std::byte* symbols,
                             const std::byte* rest, std::byte* values) {
  const std::uint8_t table[16] = {0, *in(symbols), *in(symbols + 1), *in(symbols + 2)};
  const uint8x16_t by_code = vld1q_u8(table);
  const std::byte* next = rest;
  const auto unpack_half = [&](uint8x16_t packed) {
    const uint8x16_t code = vandq_u8(packed, vdupq_n_u8(3));
    vst1q_u8(out(values), vorrq_u8(vqtbl1q_u8(by_code, code), spread(vceqzq_u8(code), next)));
    values += 16;
    return vshrq_n_u8(packed, 2);
  };
  for (; groups > 0; --groups, codes += group_code_bytes) {
    uint8x16_t left = vld1q_u8(in(codes));
    uint8x16_t right = vld1q_u8(in(codes + 16));
    for (unsigned row = 0; row < 4; ++row) {
      left = unpack_half(left);
      right = unpack_half(right);
    }
  }
  return static_cast<std::size_t>(next - rest);
}

} // namespace dscheckpoint::format

#else

namespace dscheckpoint::format {

std::size_t pack_tier_neon(const std::byte* values, std::size_t groups, const std::byte* symbols,
                           std::byte* codes, std::byte* rest) {
  return pack_tier_portable(values, groups, symbols, codes, rest);
}
std::size_t unpack_tier_neon(const std::byte* codes, std::size_t groups, const std::byte* symbols,
                             const std::byte* rest, std::byte* values) {
  return unpack_tier_portable(codes, groups, symbols, rest, values);
}

} // namespace dscheckpoint::format

#endif
