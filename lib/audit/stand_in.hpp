// The one-line files that the adapters leave under a framework's own file names, such as
// optimizer.pt. The contents are in the state of the checkpoint around them.
#pragma once

#include "aio/context.hpp"

namespace dscheckpoint::auditing {

// Goes by the file alone. Outside a checkpoint, such a file is a damaged torch file.
bool is_stand_in(aio::Context& context, const aio::Path& path);

} // namespace dscheckpoint::auditing
