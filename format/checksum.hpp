// XXH3-128, with no seed.
#pragma once

#include "dscheckpoint/manifest.hpp"
#include "format/cpu.hpp"

#include <span>
#include <string_view>

namespace dscheckpoint::format {

Checksum checksum(std::span<const std::byte> bytes, InstructionSet set = fastest_instruction_set());

// 32 lower-case hex digits, as `xxh128sum` prints them.
std::string to_hex(const Checksum& value);
std::optional<Checksum> from_hex(std::string_view digits);

// The twins of checksum() use plain types: their files must share no inline code with the rest.
void checksum_avx2(const void* data, std::size_t size_bytes, std::uint64_t* high_and_low);
void checksum_avx512(const void* data, std::size_t size_bytes, std::uint64_t* high_and_low);

} // namespace dscheckpoint::format
