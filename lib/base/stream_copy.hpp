// Copying to memory that this core will not read again.
#pragma once

#include <cstddef>
#include <span>

namespace dscheckpoint {

// As memcpy, but a large copy passes the cache by, so the old bytes at `to` are never fetched.
void stream_copy(std::span<const std::byte> from, std::byte* to);

} // namespace dscheckpoint
