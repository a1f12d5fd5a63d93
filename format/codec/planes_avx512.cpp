#include "format/codec/planes.hpp"

#ifdef __AVX512VBMI2__
#include "format/avx512.hpp"

// NOLINTBEGIN(portability-simd-intrinsics): planes.cpp is the portable twin
namespace dscheckpoint::format {
namespace {

constexpr std::size_t step = vector_512_bytes; // elements, and so one vector of each plane

struct VectorPair {
  __m512i first;
  __m512i second;
};

// For each byte of a pair of vectors, the byte of another pair that it is taken from.
struct Permutation {
  unsigned char sources[2 * vector_512_bytes];
};

// Moves the even units of `unit_bytes` to the first vector, and the odd ones to the second.
constexpr Permutation parting(unsigned unit_bytes) {
  Permutation result{};
  for (unsigned to = 0; to < 2 * step; ++to) {
    const auto unit = to % step / unit_bytes * 2 + to / step;
    result.sources[to] = static_cast<unsigned char>(unit * unit_bytes + to % unit_bytes);
  }
  return result;
}

constexpr Permutation undoing(const Permutation& other) {
  Permutation result{};
  for (unsigned char to = 0; to < 2 * step; ++to) result.sources[other.sources[to]] = to;
  return result;
}

constexpr Permutation part_bytes = parting(1);
constexpr Permutation part_halves = parting(2);
constexpr Permutation merge_bytes = undoing(part_bytes);
constexpr Permutation merge_halves = undoing(part_halves);

inline VectorPair load_pair(const void* place) {
  return {load_512(place), load_512(static_cast<const std::byte*>(place) + vector_512_bytes)};
}

inline void store_pair(VectorPair pair, std::byte* first, std::byte* second) {
  store_512(first, pair.first);
  store_512(second, pair.second);
}

inline VectorPair permuted(VectorPair pair, const Permutation& permutation) {
  const VectorPair sources = load_pair(permutation.sources);
  return {_mm512_permutex2var_epi8(pair.first, sources.first, pair.second),
          _mm512_permutex2var_epi8(pair.first, sources.second, pair.second)};
}

template <int left> VectorPair rotated(VectorPair halves) {
  return {_mm512_shldi_epi16(halves.first, halves.first, left),
          _mm512_shldi_epi16(halves.second, halves.second, left)};
}

inline VectorPair join_halves(const std::byte* low, const std::byte* high) {
  // A raw plane is read where it is stored, which may no longer be in the cache.
  prefetch_ahead(low);
  prefetch_ahead(high);
  return permuted({load_512(low), load_512(high)}, merge_bytes);
}

// Prefetches the output of a later step.
template <std::size_t width>
[[gnu::always_inline]] inline void prefetch_output(const std::byte* out) {
  for (std::size_t i = 0; i < width; ++i) prefetch_ahead(out + i * step);
}

} // namespace

std::size_t split_planes_avx512(unsigned width, const std::byte* elements, std::size_t count,
                                std::byte* const* planes) {
  // The pointers are copied to locals, because a store of bytes might otherwise change them.
  std::byte* const first = planes[0];
  std::byte* const second = planes[1];
  std::byte* const low = planes[width - 2];
  std::byte* const high = planes[width - 1];
  const std::size_t done = count / step * step;
  for (std::size_t i = 0; width == 2 && i < done; i += step) {
    store_pair(permuted(rotated<1>(load_pair(elements + i * 2)), part_bytes), low + i, high + i);
  }
  for (std::size_t i = 0; width == 4 && i < done; i += step) {
    const VectorPair early = permuted(load_pair(elements + i * 4), part_halves);
    const VectorPair late = permuted(load_pair(elements + i * 4 + 2 * step), part_halves);
    store_pair(permuted({early.first, late.first}, part_bytes), first + i, second + i);
    store_pair(permuted(rotated<1>({early.second, late.second}), part_bytes), low + i, high + i);
  }
  return done;
}

std::size_t join_planes_avx512(unsigned width, const std::byte* const* planes, std::size_t count,
                               std::byte* elements) {
  const std::byte* const first = planes[0];
  const std::byte* const second = planes[1];
  const std::byte* const low = planes[width - 2];
  const std::byte* const high = planes[width - 1];
  const std::size_t done = count / step * step;
  for (std::size_t i = 0; width == 2 && i < done; i += step) {
    std::byte* out = elements + i * 2;
    prefetch_output<2>(out);
    store_pair(rotated<15>(join_halves(low + i, high + i)), out, out + step);
  }
  for (std::size_t i = 0; width == 4 && i < done; i += step) {
    const VectorPair top = rotated<15>(join_halves(low + i, high + i));
    const VectorPair bottom = join_halves(first + i, second + i);
    std::byte* out = elements + i * 4;
    prefetch_output<4>(out);
    store_pair(permuted({bottom.first, top.first}, merge_halves), out, out + step);
    store_pair(permuted({bottom.second, top.second}, merge_halves), out + 2 * step, out + 3 * step);
  }
  return done;
}

} // namespace dscheckpoint::format
// NOLINTEND(portability-simd-intrinsics)

#else

namespace dscheckpoint::format {

std::size_t split_planes_avx512(unsigned, const std::byte*, std::size_t, std::byte* const*) {
  return 0;
}
std::size_t join_planes_avx512(unsigned, const std::byte* const*, std::size_t, std::byte*) {
  return 0;
}

} // namespace dscheckpoint::format

#endif
