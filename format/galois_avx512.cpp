#include "format/galois.hpp"

#ifdef __GFNI__
#include "format/avx512.hpp"

// NOLINTBEGIN(portability-simd-intrinsics): ISA-L's add_multiples() is the portable twin
namespace dscheckpoint::format::galois {

void add_batch_avx512(const Batch& batch, std::size_t size_bytes) {
  // The batch is copied to locals, because a store of bytes might otherwise change it.
  const Batch local = batch;
  __m512i matrices[batch_sources][batch_sums];
  for (std::size_t source = 0; source < batch_sources; ++source) {
    for (std::size_t sum = 0; sum < batch_sums; ++sum) {
      matrices[source][sum] =
          _mm512_set1_epi64(static_cast<long long>(batch.matrices[source][sum]));
    }
  }
  for (std::size_t at = 0; at < size_bytes; at += vector_512_bytes) {
    __m512i totals[batch_sums];
#pragma GCC unroll 4
    for (std::size_t sum = 0; sum < batch_sums; ++sum) totals[sum] = load_512(local.sums[sum] + at);
#pragma GCC unroll 4
    for (std::size_t source = 0; source < batch_sources; ++source) {
      const __m512i bytes = load_512(local.sources[source] + at);
#pragma GCC unroll 4
      for (std::size_t sum = 0; sum < batch_sums; ++sum) {
        totals[sum] ^= _mm512_gf2p8affine_epi64_epi8(bytes, matrices[source][sum], 0);
      }
    }
#pragma GCC unroll 4
    for (std::size_t sum = 0; sum < batch_sums; ++sum) store_512(local.sums[sum] + at, totals[sum]);
  }
}

} // namespace dscheckpoint::format::galois
// NOLINTEND(portability-simd-intrinsics)

#else

// A build without AVX-512 never chooses that instruction set.
void dscheckpoint::format::galois::add_batch_avx512(const Batch&, std::size_t) {}

#endif
