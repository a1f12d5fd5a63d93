#include "format/codec/tier.hpp"

namespace dscheckpoint::format {

constinit const SetBits set_bits = [] {
  SetBits table{};
  for (unsigned mask = 0; mask < 256; ++mask) {
    unsigned count = 0;
    for (unsigned char bit = 0; bit < 8; ++bit) {
      if ((mask >> bit & 1U) != 0) table.positions[mask][count++] = bit;
    }
  }
  return table;
}();

std::size_t pack_tier_portable(const std::byte* values, std::size_t groups,
                               const std::byte* symbols, std::byte* codes, std::byte* rest) {
  std::size_t passed = 0;
  for (std::size_t i = 0; i < groups * group_values; ++i) {
    const std::byte value = values[i];
    const unsigned code = (value == symbols[0] ? 1U : 0U) | (value == symbols[1] ? 2U : 0U) |
                          (value == symbols[2] ? 3U : 0U);
    const std::size_t shift = 2 * (i % group_values / group_code_bytes);
    std::byte& place = codes[i / group_values * group_code_bytes + i % group_code_bytes];
    place = (shift == 0 ? std::byte{0} : place) | static_cast<std::byte>(code << shift);
    rest[passed] = value;
    passed += code == 0 ? 1 : 0;
  }
  return passed;
}

std::size_t unpack_tier_portable(const std::byte* codes, std::size_t groups,
                                 const std::byte* symbols, const std::byte* rest,
                                 std::byte* values) {
  std::size_t passed = 0;
  for (std::size_t i = 0; i < groups * group_values; ++i) {
    const std::size_t shift = 2 * (i % group_values / group_code_bytes);
    const std::byte place = codes[i / group_values * group_code_bytes + i % group_code_bytes];
    const unsigned code = std::to_integer<unsigned>(place) >> shift & 3U;
    values[i] = *(code == 0 ? rest + passed : symbols + code - 1);
    passed += code == 0 ? 1 : 0;
  }
  return passed;
}

PackTier* tier_packer(InstructionSet set) {
  switch (set) {
  case InstructionSet::avx512: return pack_tier_avx512;
  case InstructionSet::avx2: return pack_tier_avx2;
  case InstructionSet::neon: return pack_tier_neon;
  default: return pack_tier_portable;
  }
}

UnpackTier* tier_unpacker(InstructionSet set) {
  switch (set) {
  case InstructionSet::avx512: return unpack_tier_avx512;
  case InstructionSet::avx2: return unpack_tier_avx2;
  case InstructionSet::neon: return unpack_tier_neon;
  default: return unpack_tier_portable;
  }
}

} // namespace dscheckpoint::format
