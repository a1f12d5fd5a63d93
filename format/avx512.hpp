// The AVX-512 intrinsics, with loads and stores of any alignment. Only *_avx512.cpp files may
// include this header.
#pragma once

#include <cstddef>
#include <cstdint>

// GCC 12 warns of the vectors that its own intrinsics leave undefined on purpose.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include <immintrin.h>

namespace dscheckpoint::format {

inline constexpr std::size_t vector_512_bytes = 64;

inline __m512i load_512(const void* place) { return _mm512_loadu_si512(place); }
inline void store_512(void* place, __m512i value) { _mm512_storeu_si512(place, value); }

// The address may lie past the end of the buffer, since a prefetch never faults or changes memory.
[[gnu::always_inline]] inline void prefetch_ahead(const void* place) {
  constexpr std::uintptr_t distance_bytes = 2048;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not leave the buffer
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(place) + distance_bytes));
}

} // namespace dscheckpoint::format
