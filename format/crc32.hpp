// The CRC-32 of zip entries and of uploads, computed in pieces and in any order.
#pragma once

#include <cstdint>
#include <span>

namespace dscheckpoint::format {

// What `piece` adds to the CRC of an entry in which `bytes_after` more follow it. The CRC is the
// XOR of the shares of all its pieces.
std::uint32_t crc_share(std::span<const std::byte> piece, std::uint64_t bytes_after);

} // namespace dscheckpoint::format
