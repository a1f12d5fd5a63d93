// Lets a device's driver pin a Buffer that it knows only by an address inside it.
#pragma once

#include <functional>
#include <span>

namespace dscheckpoint::aio {

// Called before the Buffer is unmapped. If it returns false the pages stay mapped, since the driver
// would take whatever is mapped there next for them.
using Unpin = std::function<bool()>;
using Pin = std::function<void(std::span<std::byte> buffer, Unpin& unpin)>;

// Returns the Buffer that holds `address`, or an empty span if none does. It first calls `pin`,
// unless an earlier call has set that Buffer's `unpin`.
std::span<std::byte> pin_buffer(const std::byte* address, const Pin& pin);

} // namespace dscheckpoint::aio
