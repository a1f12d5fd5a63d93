// The AVX-512 intrinsics, with loads and stores of any alignment. Only *_avx512.cpp files may
// include this header.
#pragma once

#include <cstddef>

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

} // namespace dscheckpoint::format
