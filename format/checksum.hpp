// XXH3-128, with no seed.
#pragma once

#include "dscheckpoint/manifest.hpp"

#include <span>
#include <string_view>

namespace dscheckpoint::format {

Checksum checksum(std::span<const std::byte> bytes);

// 32 lower-case hex digits, as `xxh128sum` prints them.
std::string to_hex(const Checksum& value);
std::optional<Checksum> from_hex(std::string_view digits);

// The AVX2 twin of checksum(), in plain types: that file must share no inline code with the rest.
void checksum_avx2(const void* data, std::size_t size_bytes, std::uint64_t* high_and_low);

} // namespace dscheckpoint::format
