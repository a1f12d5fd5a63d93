// Source files become tensors, state and attachments.
#pragma once

#include "interop/import/source_tree.hpp"

namespace dscheckpoint::interop {

// With `in_group` it is one rank's part, whose state can be merged with those of the others.
Contents describe_sources(OpenFiles& files, const SourceTree& tree, const Unknown& unknown,
                          bool in_group = false);

} // namespace dscheckpoint::interop
