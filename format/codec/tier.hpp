// One tier of the tiered code: two bits for each value, which name one of three symbols or say that
// the value is passed on to the next tier. docs/format.md gives the layout of the bits.
#pragma once

#include "format/cpu.hpp"

#include <cstddef>

namespace dscheckpoint::format {

inline constexpr std::size_t tier_symbols = 3;
inline constexpr std::size_t group_values = 128;
inline constexpr std::size_t group_code_bytes = 32;
inline constexpr std::size_t tier_slack_bytes = 32;

// Both do whole groups, and return how many values are passed on. `rest` holds those, and has room
// for all values and the slack, which may be read or written. To pack, the symbols must differ.
using PackTier = std::size_t(const std::byte* values, std::size_t groups, const std::byte* symbols,
                             std::byte* codes, std::byte* rest);
using UnpackTier = std::size_t(const std::byte* codes, std::size_t groups, const std::byte* symbols,
                               const std::byte* rest, std::byte* values);

PackTier* tier_packer(InstructionSet set);
UnpackTier* tier_unpacker(InstructionSet set);

PackTier pack_tier_portable;
UnpackTier unpack_tier_portable;
PackTier pack_tier_avx2;
UnpackTier unpack_tier_avx2;
PackTier pack_tier_avx512;
UnpackTier unpack_tier_avx512;
PackTier pack_tier_neon;
UnpackTier unpack_tier_neon;

// For each 8-bit mask, the positions of its set bits, lowest first.
struct SetBits {
  unsigned char positions[256][8];
};
extern const SetBits set_bits;

} // namespace dscheckpoint::format
