// The absolute paths that lead to one file, from the path that was typed to the one without links.
#pragma once

#include "interop/sources.hpp"

namespace dscheckpoint::interop {

// Resolves the symbolic links in `path` one at a time, from the left, and returns the path before
// each step and after the last. No result contains "." or "..". The file need not exist.
std::vector<aio::Path> spellings_of(aio::Context& context, const aio::Path& path);

} // namespace dscheckpoint::interop
