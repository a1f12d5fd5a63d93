// Writing an export's files.
#pragma once

#include "base/function_sink.hpp"
#include "interop/export/atomic_output.hpp"
#include "interop/export/export_plan.hpp"
#include "interop/open/open.hpp"

namespace dscheckpoint::interop {

// Creates, fills, syncs and closes them. Blocks are written as they are read, at any offset.
// Returns false, with a fallback noted, if the file system refuses that.
bool write_outputs(aio::Context& context, const TensorSet& source, const AtomicOutput& staged,
                   std::span<const OutputFile> outputs, const aio::VolumeStatus& volume);
// The same for one, from front to back.
void write_output_in_order(aio::Context& context, const TensorSet& source,
                           const AtomicOutput& staged, const OutputFile& output);
// Gives `take` the file's bytes from front to back, on the calling thread.
void produce_in_order(aio::Context& context, const TensorSet& source, const OutputFile& output,
                      const FunctionSink::Write& take);

} // namespace dscheckpoint::interop
