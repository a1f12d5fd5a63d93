#include "format/codec/fold.hpp"

#ifdef __AVX512VBMI2__
#include "format/avx512.hpp"

// NOLINTBEGIN(portability-simd-intrinsics): fold.cpp is the portable twin
namespace dscheckpoint::format {

bool fold_avx512(const std::byte* plane, const std::byte* last, std::size_t part_bytes,
                 std::size_t size_bytes, bool odd, std::byte* out) {
  const __m512i ones = _mm512_set1_epi8(1);
  const __m512i lowest = _mm512_set1_epi8(odd ? 1 : 0);
  __m512i differing = _mm512_setzero_si512();
  for (std::size_t at = 0; at < size_bytes; at += vector_512_bytes) {
    __m512i folded = load_512(last + at);
    differing |= folded ^ lowest;
    for (std::size_t bit = 0; bit < 7; ++bit) {
      const __m512i bytes = load_512(plane + bit * part_bytes + at) ^ lowest;
      differing |= bytes;
      folded = _mm512_srli_epi64(folded, 1);
      store_512(out + bit * part_bytes + at, bytes | (folded & ones));
    }
  }
  return _mm512_test_epi8_mask(differing, ones) == 0;
}

void unfold_avx512(const std::byte* stored, std::size_t part_bytes, std::size_t size_bytes,
                   bool odd, std::byte* plane, std::byte* last) {
  const __m512i ones = _mm512_set1_epi8(1);
  const __m512i lowest = _mm512_set1_epi8(odd ? 1 : 0);
  for (std::size_t at = 0; at < size_bytes; at += vector_512_bytes) {
    __m512i folded = _mm512_setzero_si512();
    for (std::size_t bit = 7; bit-- > 0;) {
      const __m512i bytes = load_512(stored + bit * part_bytes + at);
      folded = _mm512_slli_epi64(folded | (bytes & ones), 1);
      store_512(plane + bit * part_bytes + at, (bytes & ~ones) | lowest);
    }
    store_512(last + at, folded | lowest);
  }
}

} // namespace dscheckpoint::format
// NOLINTEND(portability-simd-intrinsics)

#else

namespace dscheckpoint::format {

// A build without AVX-512 never chooses that instruction set.
bool fold_avx512(const std::byte*, const std::byte*, std::size_t, std::size_t, bool, std::byte*) {
  return false;
}
void unfold_avx512(const std::byte*, std::size_t, std::size_t, bool, std::byte*, std::byte*) {}

} // namespace dscheckpoint::format

#endif
