// The even and odd forms of a plane, in which every byte has the same lowest bit. The plane's last
// eighth is stored in the lowest bits of the first seven eighths. docs/format.md gives the layout.
#pragma once

#include "format/cpu.hpp"

#include <cstddef>
#include <span>

namespace dscheckpoint::format {

// How many bytes shorter a plane of `count` bytes is when folded. It is also the size of an eighth.
std::size_t folded_bytes(std::size_t count);

// Returns false, with `out` overwritten, unless the lowest bit of each folded byte is `odd`.
bool fold(std::span<const std::byte> plane, bool odd, std::byte* out, InstructionSet set);
void unfold(const std::byte* stored, bool odd, std::span<std::byte> plane, InstructionSet set);

// These do the first `size_bytes`, a multiple of 64, of each eighth of `part_bytes`. The last
// eighth starts at `last`, after the few bytes of the plane that are not folded.
bool fold_avx512(const std::byte* plane, const std::byte* last, std::size_t part_bytes,
                 std::size_t size_bytes, bool odd, std::byte* out);
void unfold_avx512(const std::byte* stored, std::size_t part_bytes, std::size_t size_bytes,
                   bool odd, std::byte* plane, std::byte* last);

} // namespace dscheckpoint::format
