// Our own checkpoints among the sources of a save.
#pragma once

#include "interop/import/source_tree.hpp"

namespace dscheckpoint::interop {

// Their files are stored like any others, so fresh checksums would vouch for damage in them. This
// verifies each, throws its faults, and notes a sound one. One that was never committed is a
// fault if it is among the `named` sources or if `strict`, and else a warning.
void check_source_checkpoints(aio::Context& context, const SourceTree& tree,
                              const std::vector<aio::Path>& named, bool strict);

} // namespace dscheckpoint::interop
