// From a path as the user typed it to the place that it means. Every public call starts here.
#pragma once

#include "aio/context.hpp"

namespace dscheckpoint::aio {

// Refuses a URL, and a path that this OS cannot hold. A first part of "~" or "~user" is that home
// folder, unless something of that very name exists.
Path interpret(const Path& typed);

// Both interpret the path, and tie it to the present working directory. The first makes it
// absolute. The second leaves its spelling for results and messages, and has the context resolve
// it; call that before the context is shared between threads.
Path locate(const Path& typed);
Path locate(Context& context, const Path& typed);

} // namespace dscheckpoint::aio
