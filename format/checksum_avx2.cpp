// xxHash compiled for AVX2. Its own run-time dispatch is missing from many packaged builds.
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cstddef>
#include <cstdint>

namespace dscheckpoint::format {

void checksum_avx2(const void* data, std::size_t size_bytes, std::uint64_t* high_and_low) {
  const XXH128_hash_t hash = XXH3_128bits(data, size_bytes);
  high_and_low[0] = hash.high64;
  high_and_low[1] = hash.low64;
}

} // namespace dscheckpoint::format
