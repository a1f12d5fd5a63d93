// Copying a run's steps, for `copy` and for a mirror.
#pragma once

#include "checkpoint/run/run_folder.hpp"
#include "dscheckpoint/copy.hpp"

namespace dscheckpoint::checkpoint {

// With the marks, a Manager takes the copies for its own steps. Without `mix`, a destination that
// holds another run is refused with ErrorKind::exists and that advice.
void copy_marks(aio::Context& context, const RunFolder& from, const RunFolder& to, bool mix,
                std::string_view advice);

// What becomes of a copy whose sealed file, which somebody may have edited, no longer matches.
enum class ChangedFiles { replace, report };

// Copies the checkpoint unless an intact copy is there already, which it reads to find out. It
// replaces a damaged copy, and an earlier save of the same step.
void copy_step(aio::Context& context, const aio::Path& from, const aio::Path& to,
               CopyOptions options, CopyResult& result,
               ChangedFiles changed = ChangedFiles::replace);

} // namespace dscheckpoint::checkpoint
