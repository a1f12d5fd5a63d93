#include "format/codec/tier.hpp"

#ifdef __AVX2__
#include <immintrin.h>

// NOLINTBEGIN(portability-simd-intrinsics): tier.cpp is the portable twin
namespace dscheckpoint::format {
namespace {

template <class Vector> const Vector* as(const void* place) {
  return static_cast<const Vector*>(place);
}

unsigned count_bits(unsigned mask) { return static_cast<unsigned>(_mm_popcnt_u32(mask)); }

// 32 values, with those that are passed on moved to the front of each eight.
struct Row {
  __m256i kept;
  unsigned mask; // of those that are passed on
};

inline __m256i keep(__m256i values, unsigned mask) {
  const auto positions = [&](unsigned shift) {
    return _mm_loadl_epi64(as<__m128i>(set_bits.positions[mask >> shift & 0xFFU]));
  };
  const __m256i indexes = _mm256_set_m128i(_mm_unpacklo_epi64(positions(16), positions(24)),
                                           _mm_unpacklo_epi64(positions(0), positions(8)));
  constexpr long long eights = 0x0808'0808'0808'0808;
  return _mm256_shuffle_epi8(values,
                             _mm256_or_si256(indexes, _mm256_set_epi64x(eights, 0, eights, 0)));
}

inline std::byte* append(Row row, std::byte* rest) {
  const auto put = [&](unsigned earlier, __m128i eight) {
    _mm_storel_epi64(reinterpret_cast<__m128i*>(rest + count_bits(row.mask & earlier)), eight);
  };
  const __m128i low = _mm256_castsi256_si128(row.kept);
  const __m128i high = _mm256_extracti128_si256(row.kept, 1);
  put(0, low);
  put(0xFF, _mm_unpackhi_epi64(low, low));
  put(0xFFFF, high);
  put(0xFF'FFFF, _mm_unpackhi_epi64(high, high));
  return rest + count_bits(row.mask);
}

// Gives the bytes that are marked with -1 the next values of `rest`, and zeroes the others.
__m256i spread(__m256i marked, const std::byte*& rest) {
  const auto mask = static_cast<unsigned>(_mm256_movemask_epi8(marked));
  const __m256i next =
      _mm256_loadu2_m128i(as<__m128i>(rest + count_bits(mask & 0xFFFFU)), as<__m128i>(rest));
  rest += count_bits(mask);
  // In each half, a running sum makes the n-th mark -n, whose complement is its index in `next`.
  __m256i sums = _mm256_add_epi8(marked, _mm256_slli_si256(marked, 1));
  sums = _mm256_add_epi8(sums, _mm256_slli_si256(sums, 2));
  sums = _mm256_add_epi8(sums, _mm256_slli_si256(sums, 4));
  sums = _mm256_add_epi8(sums, _mm256_slli_si256(sums, 8));
  // An unmarked byte's index has its top bit set, which gives zero.
  const __m256i indexes = _mm256_xor_si256(_mm256_and_si256(sums, marked), _mm256_set1_epi8(-1));
  return _mm256_shuffle_epi8(next, indexes);
}

} // namespace

std::size_t pack_tier_avx2(const std::byte* values, std::size_t groups, const std::byte* symbols,
                           std::byte* codes, std::byte* rest) {
  const __m256i first = _mm256_set1_epi8(static_cast<char>(symbols[0]));
  const __m256i second = _mm256_set1_epi8(static_cast<char>(symbols[1]));
  const __m256i third = _mm256_set1_epi8(static_cast<char>(symbols[2]));
  std::byte* end = rest;
  for (; groups > 0; --groups, codes += group_code_bytes) {
    __m256i packed = _mm256_setzero_si256();
    // All of a group's loads come before its stores, whose addresses are known late. Loading each
    // row after the stores of the one before is three times slower on some machines.
    Row rows[4];
#ifdef __GNUC__
#pragma GCC unroll 4
#endif
    for (unsigned i = 0; i < 4; ++i, values += group_code_bytes) {
      const __m256i row = _mm256_loadu_si256(as<__m256i>(values));
      const __m256i is_third = _mm256_cmpeq_epi8(row, third);
      const __m256i low = _mm256_or_si256(_mm256_cmpeq_epi8(row, first), is_third);
      const __m256i high = _mm256_or_si256(_mm256_cmpeq_epi8(row, second), is_third);
      const __m256i code = _mm256_sub_epi8(_mm256_abs_epi8(low), _mm256_add_epi8(high, high));
      packed = _mm256_or_si256(packed, _mm256_slli_epi16(code, static_cast<int>(2 * i)));
      const auto mask = ~static_cast<unsigned>(_mm256_movemask_epi8(_mm256_or_si256(low, high)));
      rows[i] = {keep(row, mask), mask};
    }
    end = append(rows[3], append(rows[2], append(rows[1], append(rows[0], end))));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(codes), packed);
  }
  return static_cast<std::size_t>(end - rest);
}

std::size_t unpack_tier_avx2(const std::byte* codes, std::size_t groups, const std::byte* symbols,
                             const std::byte* rest, std::byte* values) {
  const __m256i by_code = _mm256_set1_epi32(static_cast<int>(
      static_cast<unsigned>(symbols[0]) << 8U | static_cast<unsigned>(symbols[1]) << 16U |
      static_cast<unsigned>(symbols[2]) << 24U));
  const std::byte* next = rest;
  for (; groups > 0; --groups, codes += group_code_bytes) {
    __m256i packed = _mm256_loadu_si256(as<__m256i>(codes));
    for (unsigned row = 0; row < 4; ++row, values += group_code_bytes) {
      const __m256i code = _mm256_and_si256(packed, _mm256_set1_epi8(3));
      const __m256i passed = spread(_mm256_cmpeq_epi8(code, _mm256_setzero_si256()), next);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(values),
                          _mm256_or_si256(_mm256_shuffle_epi8(by_code, code), passed));
      packed = _mm256_srli_epi16(packed, 2);
    }
  }
  return static_cast<std::size_t>(next - rest);
}

} // namespace dscheckpoint::format
// NOLINTEND(portability-simd-intrinsics)

#else

namespace dscheckpoint::format {

std::size_t pack_tier_avx2(const std::byte* values, std::size_t groups, const std::byte* symbols,
                           std::byte* codes, std::byte* rest) {
  return pack_tier_portable(values, groups, symbols, codes, rest);
}
std::size_t unpack_tier_avx2(const std::byte* codes, std::size_t groups, const std::byte* symbols,
                             const std::byte* rest, std::byte* values) {
  return unpack_tier_portable(codes, groups, symbols, rest, values);
}

} // namespace dscheckpoint::format

#endif
