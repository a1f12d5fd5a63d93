// The one-line files that the adapters leave under a framework's own file names, such as
// optimizer.pt. The real contents are in the state of the checkpoint around them.
#pragma once

#include "aio/context.hpp"

namespace dscheckpoint::interop {

// Stored checkpoints hold this text, so it cannot change.
inline constexpr std::string_view placeholder_text =
    "This file's contents are in the dscheckpoint checkpoint around it.\n";

// Goes by the file alone. Outside a checkpoint, such a file is a damaged torch file.
bool is_placeholder(aio::Context& context, const aio::Path& path);

} // namespace dscheckpoint::interop
