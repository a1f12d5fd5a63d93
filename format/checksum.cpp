#include "format/checksum.hpp"

#include "base/text.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <array>

namespace dscheckpoint::format {

Checksum checksum(std::span<const std::byte> bytes, InstructionSet set) {
  if (set >= InstructionSet::avx2) {
    std::array<std::uint64_t, 2> halves{};
    const auto twin = set == InstructionSet::avx512 ? checksum_avx512 : checksum_avx2;
    twin(bytes.data(), bytes.size(), halves.data());
    return {halves[0], halves[1]};
  }
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.high64, hash.low64};
}

std::string to_hex(const Checksum& value) { return text("{:016x}{:016x}", value.high, value.low); }

std::optional<Checksum> from_hex(std::string_view digits) {
  if (digits.size() != 32) return std::nullopt;
  Checksum value;
  for (std::size_t i = 0; i < digits.size(); ++i) {
    const std::size_t digit = std::string_view("0123456789abcdef").find(digits[i]);
    if (digit == std::string_view::npos) return std::nullopt;
    std::uint64_t& half = i < 16 ? value.high : value.low;
    half = (half << 4U) | digit;
  }
  return value;
}

} // namespace dscheckpoint::format
