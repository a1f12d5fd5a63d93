// Copying a run's steps, for `copy` and for a mirror.
#pragma once

#include "checkpoint/run/run_folder.hpp"
#include "dscheckpoint/copy.hpp"

namespace dscheckpoint::checkpoint {

// The operation of the faults that refuse a mirror, as opposed to those of one that does not work.
inline constexpr const char* claiming_mirror = "mirror";
// The refusal to use a mirror that has the steps of another run.
Fault another_run_in(const aio::Path& mirror);

// What becomes of a copy whose sealed file, which somebody may have edited, no longer matches.
enum class ChangedFiles { replace, report };

// Copies the checkpoint unless an intact copy is there already, which it reads to find out. It
// replaces a damaged copy.
void copy_step(aio::Context& context, const aio::Path& from, const aio::Path& to,
               CopyOptions options, CopyResult& result, ChangedFiles changed,
               const std::function<void()>& before_commit = {});

// Copies a step of a mirror into a run folder on a disk, and sets aside any step with its name. A
// framework takes every folder with a step's name for a whole step, so the copy gets that name
// last.
void fetch_step(aio::Context& context, const Step& step, const RunFolder& folder);

} // namespace dscheckpoint::checkpoint
