// Writing an export's files.
#pragma once

#include "interop/export/atomic_output.hpp"
#include "interop/export/export_plan.hpp"
#include "store/manifest.hpp"

namespace dscheckpoint::interop {

// Creates, fills, syncs and closes them. Blocks are written as they are read, at any offset. If the
// file system refuses that, the files are written again from front to back.
void write_outputs(aio::Context& context, const store::Stored& stored, const AtomicOutput& staged,
                   std::span<const OutputFile> outputs, const aio::VolumeStatus& volume);

} // namespace dscheckpoint::interop
