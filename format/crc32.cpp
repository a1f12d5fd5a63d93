#include "format/crc32.hpp"

#include <algorithm>
#include <zlib.h>

#ifdef DSCHECKPOINT_HAS_ISAL
#include <isa-l/crc.h>
#endif

namespace dscheckpoint::format {

std::uint32_t crc_share(std::span<const std::byte> piece, std::uint64_t bytes_after) {
  if (piece.empty()) return 0;
  const auto* bytes = reinterpret_cast<const unsigned char*>(piece.data());
#ifdef DSCHECKPOINT_HAS_ISAL
  uLong crc = crc32_gzip_refl(0, bytes, piece.size());
#else
  uLong crc = crc32_z(0, bytes, piece.size());
#endif
  // zlib's length is a long, which has 32 bits on Windows.
  constexpr std::uint64_t longest_step = (std::uint64_t{1} << (8 * sizeof(z_off_t) - 1)) - 1;
  while (bytes_after > 0) {
    const std::uint64_t step = std::min(bytes_after, longest_step);
    crc = crc32_combine(crc, 0, static_cast<z_off_t>(step));
    bytes_after -= step;
  }
  return static_cast<std::uint32_t>(crc);
}

} // namespace dscheckpoint::format
