// Splitting 2- and 4-byte floats into byte planes, and joining them again.
//
// The top 16 bits of each element are first rotated left by one. That moves the sign out of the
// way, so that the last plane of a bf16 or an fp32 is exactly its exponent.
#pragma once

#include "format/cpu.hpp"

#include <cstddef>

namespace dscheckpoint::format {

// Plane p holds byte p of each of the `count` elements. `width` is 2 or 4.
void split_planes(unsigned width, const std::byte* elements, std::size_t count,
                  std::byte* const* planes, InstructionSet set = fastest_instruction_set());
void join_planes(unsigned width, const std::byte* const* planes, std::size_t count,
                 std::byte* elements, InstructionSet set = fastest_instruction_set());

// The same for the elements from `first` on, without vector instructions.
void split_planes_portable(unsigned width, const std::byte* elements, std::size_t first,
                           std::size_t count, std::byte* const* planes);
void join_planes_portable(unsigned width, const std::byte* const* planes, std::size_t first,
                          std::size_t count, std::byte* elements);

// These do whole vectors only, and return how many elements that was.
std::size_t split_planes_avx2(unsigned width, const std::byte* elements, std::size_t count,
                              std::byte* const* planes);
std::size_t join_planes_avx2(unsigned width, const std::byte* const* planes, std::size_t count,
                             std::byte* elements);
std::size_t split_planes_avx512(unsigned width, const std::byte* elements, std::size_t count,
                                std::byte* const* planes);
std::size_t join_planes_avx512(unsigned width, const std::byte* const* planes, std::size_t count,
                               std::byte* elements);
std::size_t split_planes_neon(unsigned width, const std::byte* elements, std::size_t count,
                              std::byte* const* planes);
std::size_t join_planes_neon(unsigned width, const std::byte* const* planes, std::size_t count,
                             std::byte* elements);

} // namespace dscheckpoint::format
