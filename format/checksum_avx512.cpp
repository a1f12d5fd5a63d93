// XXH3-128 with AVX-512. xxHash's own loop makes two dependent additions for each 64 bytes, and on
// Zen 5 their latency limits its speed. The loop here sums the same terms in independent chains.
// Short inputs, the constants and the final mix are xxHash's.
#include <cstddef>
#include <cstdint>

#ifdef __AVX512F__
#include "format/avx512.hpp"
#endif

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace dscheckpoint::format {
namespace {

#ifdef __AVX512F__
// NOLINTBEGIN(portability-simd-intrinsics): xxHash is the portable twin
constexpr std::size_t stripe_bytes = vector_512_bytes;
constexpr std::size_t secret_bytes = sizeof XXH3_kSecret;
constexpr std::size_t key_step_bytes = 8; // from one stripe's key to the next, within the secret
constexpr std::size_t stripes_per_round = (secret_bytes - stripe_bytes) / key_step_bytes;
constexpr std::size_t round_bytes = stripes_per_round * stripe_bytes;
constexpr std::size_t prefetch_distance_bytes = 2048;

// What some stripes add to the accumulator.
struct StripeSums {
  __m512i products = _mm512_setzero_si512();
  __m512i words = _mm512_setzero_si512();

  void add(const unsigned char* stripe, const unsigned char* key) {
    const __m512i data = load_512(stripe);
    const __m512i keyed = _mm512_xor_si512(data, load_512(key));
    products = _mm512_add_epi64(products, _mm512_mul_epu32(keyed, _mm512_srli_epi64(keyed, 32)));
    words = _mm512_add_epi64(words, data);
  }

  // Each word goes to the neighbouring lane, so their sum can be moved there once.
  [[nodiscard]] __m512i added_to(__m512i accumulator) const {
    const __m512i swapped = _mm512_shuffle_epi32(words, _MM_PERM_BADC);
    return _mm512_add_epi64(accumulator, _mm512_add_epi64(products, swapped));
  }
};

inline __m512i scrambled(__m512i accumulator) {
  const __m512i key = load_512(XXH3_kSecret + secret_bytes - stripe_bytes);
  const __m512i mixed =
      _mm512_xor_si512(_mm512_xor_si512(accumulator, key), _mm512_srli_epi64(accumulator, 47));
  const __m512i prime = _mm512_set1_epi64(XXH_PRIME32_1);
  const __m512i high = _mm512_mul_epu32(_mm512_srli_epi64(mixed, 32), prime);
  return _mm512_add_epi64(_mm512_mul_epu32(mixed, prime), _mm512_slli_epi64(high, 32));
}

XXH128_hash_t hash_of(const unsigned char* data, std::size_t size_bytes) {
  if (size_bytes <= round_bytes) return XXH3_128bits(data, size_bytes);
  alignas(vector_512_bytes) xxh_u64 lanes[] = XXH3_INIT_ACC;
  __m512i accumulator = load_512(lanes);
  const unsigned char* const end = data + size_bytes;
  for (std::size_t left = size_bytes; left > round_bytes; left -= round_bytes) {
    const unsigned char* ahead =
        left > prefetch_distance_bytes + round_bytes ? data + prefetch_distance_bytes : data;
    StripeSums sums;
#pragma GCC unroll 16
    for (std::size_t i = 0; i < stripes_per_round; ++i) {
      __builtin_prefetch(ahead + i * stripe_bytes);
      sums.add(data + i * stripe_bytes, XXH3_kSecret + i * key_step_bytes);
    }
    accumulator = scrambled(sums.added_to(accumulator));
    data += round_bytes;
  }
  // The last stripe ends with the input, and may overlap the stripe before it.
  constexpr std::size_t last_key_offset = secret_bytes - stripe_bytes - 7;
  const unsigned char* const last = end - stripe_bytes;
  StripeSums sums;
  for (const unsigned char* key = XXH3_kSecret; data < last; key += key_step_bytes) {
    sums.add(data, key);
    data += stripe_bytes;
  }
  sums.add(last, XXH3_kSecret + last_key_offset);
  store_512(lanes, sums.added_to(accumulator));

  constexpr std::size_t low_key_offset = 11;
  constexpr std::size_t high_key_offset = secret_bytes - stripe_bytes - low_key_offset;
  return {XXH3_mergeAccs(lanes, XXH3_kSecret + low_key_offset, size_bytes * XXH_PRIME64_1),
          XXH3_mergeAccs(lanes, XXH3_kSecret + high_key_offset, ~(size_bytes * XXH_PRIME64_2))};
}
// NOLINTEND(portability-simd-intrinsics)
#else
XXH128_hash_t hash_of(const unsigned char* data, std::size_t size_bytes) {
  return XXH3_128bits(data, size_bytes);
}
#endif

} // namespace

void checksum_avx512(const void* data, std::size_t size_bytes, std::uint64_t* high_and_low) {
  const XXH128_hash_t hash = hash_of(static_cast<const unsigned char*>(data), size_bytes);
  high_and_low[0] = hash.high64;
  high_and_low[1] = hash.low64;
}

} // namespace dscheckpoint::format
