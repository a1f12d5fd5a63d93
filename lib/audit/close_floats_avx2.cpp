#include "audit/close_floats.hpp"

#if defined(__x86_64__) || defined(_M_X64)
#include <immintrin.h>

namespace dscheckpoint::auditing {
namespace {

// A rounded distance is below the bound only if the exact one is. That of a NaN never is.
__m256 is_close(__m256i one, __m256i other, __m256 bound) {
  const __m256 distance = _mm256_sub_ps(_mm256_castsi256_ps(one), _mm256_castsi256_ps(other));
  return _mm256_cmp_ps(_mm256_andnot_ps(_mm256_set1_ps(-0.0F), distance), bound, _CMP_LT_OQ);
}

} // namespace

int count_close_changes_avx2(unsigned width, const void* one, const void* other,
                             std::size_t size_bytes, float bound) {
  const __m256 bounds = _mm256_set1_ps(bound);
  const __m256i high = _mm256_set1_epi32(-0x10000);
  __m256 close = _mm256_castsi256_ps(_mm256_set1_epi32(-1));
  int equal_bytes = 0;
  for (std::size_t i = 0; i < size_bytes / sizeof(__m256i); ++i) {
    const __m256i left = _mm256_loadu_si256(static_cast<const __m256i*>(one) + i);
    const __m256i right = _mm256_loadu_si256(static_cast<const __m256i*>(other) + i);
    if (width == 2) {
      const __m256 even =
          is_close(_mm256_slli_epi32(left, 16), _mm256_slli_epi32(right, 16), bounds);
      const __m256 odd =
          is_close(_mm256_and_si256(left, high), _mm256_and_si256(right, high), bounds);
      close = _mm256_and_ps(close, _mm256_and_ps(even, odd));
    } else {
      close = _mm256_and_ps(close, is_close(left, right, bounds));
    }
    const __m256i equal =
        width == 2 ? _mm256_cmpeq_epi16(left, right) : _mm256_cmpeq_epi32(left, right);
    equal_bytes += _mm_popcnt_u32(static_cast<unsigned>(_mm256_movemask_epi8(equal)));
  }
  if (_mm256_movemask_ps(close) != 0xFF) return -1;
  return (static_cast<int>(size_bytes) - equal_bytes) / static_cast<int>(width);
}

} // namespace dscheckpoint::auditing
#else
int dscheckpoint::auditing::count_close_changes_avx2(unsigned, const void*, const void*,
                                                     std::size_t, float) {
  return -1;
}
#endif
