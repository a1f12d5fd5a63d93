// Moving through a block's bytes, for the codecs.
#pragma once

#include "base/failure.hpp"

#include <cstring>
#include <span>

namespace dscheckpoint::format {

// GCC 12 compiles std::ranges::copy of bytes to a loop that moves one at a time.
inline void copy_bytes(std::span<const std::byte> from, std::byte* to) {
  if (!from.empty()) std::memcpy(to, from.data(), from.size());
}

// The first bytes of `rest`, which loses them.
inline std::span<const std::byte> take(std::span<const std::byte>& rest, std::size_t size) {
  if (size > rest.size()) malformed("the block does not decode: it ends too soon");
  return std::exchange(rest, rest.subspan(size)).first(size);
}

// The bytes after the last whole element, which end a stored block.
inline void take_remainder(std::span<const std::byte> stored, std::span<std::byte> out) {
  copy_bytes(take(stored, out.size()), out.data());
  if (!stored.empty()) malformed("the block does not decode: it has bytes left over");
}

} // namespace dscheckpoint::format
