#include "format/codec/planes.hpp"

#ifdef __AVX2__
#include <immintrin.h>

// NOLINTBEGIN(portability-simd-intrinsics): planes.cpp is the portable twin
namespace dscheckpoint::format {
namespace {

constexpr std::size_t step = 32; // elements, and so one vector of each plane

__m256i load_vector(const std::byte* place) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(place));
}

void store_vector(std::byte* place, __m256i value) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(place), value);
}

// Packing and unpacking work within each 128-bit lane; this puts the quarters back in order.
__m256i across_lanes(__m256i value) { return _mm256_permute4x64_epi64(value, 0xD8); }

// 32 half-words.
struct Halves {
  __m256i first;
  __m256i second;
};

template <int left> Halves rotated(Halves halves) {
  const auto turn = [](__m256i value) {
    return _mm256_or_si256(_mm256_slli_epi16(value, left), _mm256_srli_epi16(value, 16 - left));
  };
  return {turn(halves.first), turn(halves.second)};
}

void split_halves(Halves halves, std::byte* low, std::byte* high) {
  const __m256i mask = _mm256_set1_epi16(0xFF);
  store_vector(low, across_lanes(_mm256_packus_epi16(_mm256_and_si256(halves.first, mask),
                                                     _mm256_and_si256(halves.second, mask))));
  store_vector(high, across_lanes(_mm256_packus_epi16(_mm256_srli_epi16(halves.first, 8),
                                                      _mm256_srli_epi16(halves.second, 8))));
}

Halves join_halves(const std::byte* low, const std::byte* high) {
  const __m256i lows = across_lanes(load_vector(low));
  const __m256i highs = across_lanes(load_vector(high));
  return {_mm256_unpacklo_epi8(lows, highs), _mm256_unpackhi_epi8(lows, highs)};
}

// The low or the high half-word of each of 16 words.
template <int shift> __m256i halves_of_words(const std::byte* words) {
  const auto pick = [](__m256i value) {
    return _mm256_and_si256(_mm256_srli_epi32(value, shift), _mm256_set1_epi32(0xFFFF));
  };
  return across_lanes(_mm256_packus_epi32(pick(load_vector(words)), pick(load_vector(words + 32))));
}

void store_words(std::byte* words, __m256i lows, __m256i highs) {
  store_vector(words, _mm256_unpacklo_epi16(across_lanes(lows), across_lanes(highs)));
  store_vector(words + 32, _mm256_unpackhi_epi16(across_lanes(lows), across_lanes(highs)));
}

} // namespace

std::size_t split_planes_avx2(unsigned width, const std::byte* elements, std::size_t count,
                              std::byte* const* planes) {
  // In locals, as a store of bytes might otherwise change them.
  std::byte* const first = planes[0];
  std::byte* const second = planes[1];
  std::byte* const low = planes[width - 2];
  std::byte* const high = planes[width - 1];
  const std::size_t done = count / step * step;
  for (std::size_t i = 0; width == 2 && i < done; i += step) {
    const std::byte* in = elements + i * 2;
    split_halves(rotated<1>({load_vector(in), load_vector(in + 32)}), low + i, high + i);
  }
  for (std::size_t i = 0; width == 4 && i < done; i += step) {
    const std::byte* in = elements + i * 4;
    const Halves bottom{halves_of_words<0>(in), halves_of_words<0>(in + 64)};
    const Halves top{halves_of_words<16>(in), halves_of_words<16>(in + 64)};
    split_halves(bottom, first + i, second + i);
    split_halves(rotated<1>(top), low + i, high + i);
  }
  return done;
}

std::size_t join_planes_avx2(unsigned width, const std::byte* const* planes, std::size_t count,
                             std::byte* elements) {
  const std::byte* const first = planes[0];
  const std::byte* const second = planes[1];
  const std::byte* const low = planes[width - 2];
  const std::byte* const high = planes[width - 1];
  const std::size_t done = count / step * step;
  for (std::size_t i = 0; width == 2 && i < done; i += step) {
    const Halves top = rotated<15>(join_halves(low + i, high + i));
    store_vector(elements + i * 2, top.first);
    store_vector(elements + i * 2 + 32, top.second);
  }
  for (std::size_t i = 0; width == 4 && i < done; i += step) {
    const Halves top = rotated<15>(join_halves(low + i, high + i));
    const Halves bottom = join_halves(first + i, second + i);
    store_words(elements + i * 4, bottom.first, top.first);
    store_words(elements + i * 4 + 64, bottom.second, top.second);
  }
  return done;
}

} // namespace dscheckpoint::format
// NOLINTEND(portability-simd-intrinsics)

#else

namespace dscheckpoint::format {

std::size_t split_planes_avx2(unsigned, const std::byte*, std::size_t, std::byte* const*) {
  return 0;
}
std::size_t join_planes_avx2(unsigned, const std::byte* const*, std::size_t, std::byte*) {
  return 0;
}

} // namespace dscheckpoint::format

#endif
