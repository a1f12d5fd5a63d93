#include "format/codec/tier.hpp"

#ifdef __AVX512VBMI2__
#include "format/avx512.hpp"

// NOLINTBEGIN(portability-simd-intrinsics): tier.cpp is the portable twin
namespace dscheckpoint::format {
namespace {

std::size_t count_bits(__mmask64 mask) { return static_cast<std::size_t>(_mm_popcnt_u64(mask)); }

// A vector holds two of a group's four rows of 32 values. Returns the shift of each value's code
// within its byte, for the rows `row` and `row + 1`.
__m512i shifts_from(long long row) {
  const long long low = 2 * row * 0x0001'0001'0001'0001;
  const long long high = 2 * (row + 1) * 0x0001'0001'0001'0001;
  return _mm512_set_epi64(high, high, high, high, low, low, low, low);
}

} // namespace

std::size_t pack_tier_avx512(const std::byte* values, std::size_t groups, const std::byte* symbols,
                             std::byte* codes, std::byte* rest) {
  const __m512i first = _mm512_set1_epi8(static_cast<char>(symbols[0]));
  const __m512i second = _mm512_set1_epi8(static_cast<char>(symbols[1]));
  const __m512i third = _mm512_set1_epi8(static_cast<char>(symbols[2]));
  std::byte* end = rest;
  const auto pack_rows = [&](__m512i rows, __m512i shifts) {
    __m512i code = _mm512_maskz_set1_epi8(_mm512_cmpeq_epi8_mask(rows, first), 1);
    code = _mm512_mask_mov_epi8(code, _mm512_cmpeq_epi8_mask(rows, second), _mm512_set1_epi8(2));
    code = _mm512_mask_mov_epi8(code, _mm512_cmpeq_epi8_mask(rows, third), _mm512_set1_epi8(3));
    const __mmask64 passed = _mm512_testn_epi8_mask(code, code);
    // Zen 4 is very slow at compressing straight into memory.
    store_512(end, _mm512_mask_compress_epi8(rows, passed, rows));
    end += count_bits(passed);
    return _mm512_sllv_epi16(code, shifts);
  };
  for (; groups > 0; --groups, values += group_values, codes += group_code_bytes) {
    const __m512i upper_rows = load_512(values);
    const __m512i lower_rows = load_512(values + vector_512_bytes);
    const __m512i upper = pack_rows(upper_rows, shifts_from(0));
    const __m512i both = _mm512_or_si512(upper, pack_rows(lower_rows, shifts_from(2)));
    _mm256_storeu_si256(
        reinterpret_cast<__m256i*>(codes),
        _mm256_or_si256(_mm512_castsi512_si256(both), _mm512_extracti64x4_epi64(both, 1)));
  }
  return static_cast<std::size_t>(end - rest);
}

std::size_t unpack_tier_avx512(const std::byte* codes, std::size_t groups, const std::byte* symbols,
                               const std::byte* rest, std::byte* values) {
  const __m512i by_code = _mm512_set1_epi32(static_cast<int>(
      static_cast<unsigned>(symbols[0]) << 8U | static_cast<unsigned>(symbols[1]) << 16U |
      static_cast<unsigned>(symbols[2]) << 24U));
  const std::byte* next = rest;
  const auto unpack_rows = [&](__m512i packed, __m512i shifts) {
    const __m512i code = _mm512_and_si512(_mm512_srlv_epi16(packed, shifts), _mm512_set1_epi8(3));
    const __mmask64 passed = _mm512_testn_epi8_mask(code, code);
    const __m512i candidates = load_512(next);
    next += count_bits(passed);
    return _mm512_mask_expand_epi8(_mm512_shuffle_epi8(by_code, code), passed, candidates);
  };
  for (; groups > 0; --groups, values += group_values, codes += group_code_bytes) {
    prefetch_ahead(codes);
    const __m512i packed =
        _mm512_broadcast_i64x4(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes)));
    const __m512i upper_rows = unpack_rows(packed, shifts_from(0));
    const __m512i lower_rows = unpack_rows(packed, shifts_from(2));
    store_512(values, upper_rows);
    store_512(values + vector_512_bytes, lower_rows);
  }
  return static_cast<std::size_t>(next - rest);
}

} // namespace dscheckpoint::format
// NOLINTEND(portability-simd-intrinsics)

#else

namespace dscheckpoint::format {

std::size_t pack_tier_avx512(const std::byte* values, std::size_t groups, const std::byte* symbols,
                             std::byte* codes, std::byte* rest) {
  return pack_tier_portable(values, groups, symbols, codes, rest);
}
std::size_t unpack_tier_avx512(const std::byte* codes, std::size_t groups, const std::byte* symbols,
                               const std::byte* rest, std::byte* values) {
  return unpack_tier_portable(codes, groups, symbols, rest, values);
}

} // namespace dscheckpoint::format

#endif
