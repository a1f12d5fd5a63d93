// The engine's settings that its users have no reason to choose.
#pragma once

#include "dscheckpoint/aio.hpp"

namespace dscheckpoint::aio {

// An Engine for an OS whose page cache has pages of this size, a multiple of 4096.
Engine engine_for_pages(const IoOptions& options, std::size_t page_bytes);

} // namespace dscheckpoint::aio
