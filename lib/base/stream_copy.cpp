#include "base/stream_copy.hpp"

#include <cstdint>
#include <cstring>

// Other processors get memcpy. Arm's server cores notice such a copy by themselves.
#if defined(__x86_64__) || defined(_M_X64)
#define DSCHECKPOINT_STREAMING_STORES
#include <emmintrin.h>
#endif

namespace dscheckpoint {

// NOLINTBEGIN(portability-simd-intrinsics)
void stream_lines(std::span<const std::byte> from, std::byte* to) {
  std::size_t at = 0;
#ifdef DSCHECKPOINT_STREAMING_STORES
  constexpr std::size_t line_bytes = 64;
  constexpr std::size_t page_bytes = 4096;
  const std::size_t head_bytes = (0 - reinterpret_cast<std::uintptr_t>(to)) % line_bytes;
  if (head_bytes + line_bytes <= from.size()) {
    if (head_bytes > 0) std::memcpy(to, from.data(), head_bytes);
    for (at = head_bytes; at + line_bytes <= from.size(); at += line_bytes) {
      // Looking up the address of a page some way ahead saves a fifth of the time.
      if (at % page_bytes < line_bytes && at + 4 * page_bytes < from.size()) {
        _mm_prefetch(reinterpret_cast<const char*>(to + at + 4 * page_bytes), _MM_HINT_NTA);
      }
      const auto* in = reinterpret_cast<const __m128i*>(from.data() + at);
      auto* out = reinterpret_cast<__m128i*>(to + at);
      _mm_stream_si128(out, _mm_loadu_si128(in));
      _mm_stream_si128(out + 1, _mm_loadu_si128(in + 1));
      _mm_stream_si128(out + 2, _mm_loadu_si128(in + 2));
      _mm_stream_si128(out + 3, _mm_loadu_si128(in + 3));
    }
  }
#endif
  if (at < from.size()) std::memcpy(to + at, from.data() + at, from.size() - at);
}

void finish_streaming() {
#ifdef DSCHECKPOINT_STREAMING_STORES
  _mm_sfence(); // no lock orders these stores
#endif
}
// NOLINTEND(portability-simd-intrinsics)

void stream_copy(std::span<const std::byte> from, std::byte* to) {
  if (from.size() >= least_streamed_bytes) {
    stream_lines(from, to);
    finish_streaming();
  } else if (!from.empty()) {
    std::memcpy(to, from.data(), from.size());
  }
}

} // namespace dscheckpoint
