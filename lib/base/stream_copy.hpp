// Copying to memory that this core will not read again.
#pragma once

#include <cstddef>
#include <span>

namespace dscheckpoint {

inline constexpr std::size_t least_streamed_bytes = std::size_t{32} << 10;

// As memcpy, but a large copy passes the cache by, so the old bytes at `to` are never fetched.
void stream_copy(std::span<const std::byte> from, std::byte* to);

// The same for one short piece of a large copy. After the last piece, call finish_streaming()
// before another thread may read the bytes.
void stream_lines(std::span<const std::byte> from, std::byte* to);
void finish_streaming();

} // namespace dscheckpoint
