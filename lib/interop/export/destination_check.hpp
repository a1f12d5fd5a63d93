// What a write must not do to the files that are at its destination, even when asked to
// overwrite.
#pragma once

#include "interop/export/atomic_output.hpp"

namespace dscheckpoint::interop {

// Refuses an output that would replace one of the export's own sources, or a file that a checkpoint
// or a seal covers, or that would leave older weights where a loader could take them. The sources
// are those in the context's Privacy. `is_whole` says that the output has all of their tensors.
void check_harmless(aio::Context& context, const AtomicOutput::Layout& layout, bool is_whole);

// Refuses to make a folder whose name promises a file of a format that cannot be written.
void check_not_named_as_file(aio::Context& context, const aio::Path& folder);

// Refuses a save of files to `checkpoint` if one of them is a sealed file of the checkpoint that is
// there, since replacing that checkpoint would delete the source and all that was saved with it.
void check_sources_outlast_save(aio::Context& context, const store::Place& checkpoint);

} // namespace dscheckpoint::interop
