// Recognises a placeholder file (format/placeholder.hpp) by its content.
#pragma once

#include "aio/context.hpp"

namespace dscheckpoint::interop {

// Goes by the file alone. Outside a checkpoint, such a file is a damaged torch file.
bool is_placeholder(aio::Context& context, const aio::Path& path);

} // namespace dscheckpoint::interop
