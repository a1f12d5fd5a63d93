// Copying a run's steps, for `copy` and for a mirror.
#pragma once

#include "checkpoint/run/run_folder.hpp"
#include "checkpoint/run/upload_team.hpp"
#include "dscheckpoint/copy.hpp"

namespace dscheckpoint::checkpoint {

// The Fault::operation of a mirror's refusal, which tells a refusal from a failed request.
inline constexpr const char* claiming_mirror = "mirror";
// The refusal to use a mirror that has the steps of another run.
Fault another_run_in(const aio::Path& mirror);

// What copy_step() does with an existing copy whose sealed file has changed, perhaps by an edit.
enum class ChangedFiles { replace, report };

// Copies the checkpoint unless `to` already holds an intact copy, which it verifies. A damaged copy
// is replaced. `before_commit` is as for copy_checkpoint(). With `team`, the group's other ranks
// help.
void copy_step(aio::Context& context, const store::Place& from, const store::Place& to,
               CopyOptions options, CopyResult& result, ChangedFiles changed,
               const std::function<void()>& before_commit = {}, UploadTeam* team = nullptr);

// Copies a step of a mirror into a run folder on a disk, and sets aside any step with its name. A
// framework takes every folder with a step's name for a whole step, so the copy gets that name
// last.
void fetch_step(aio::Context& context, const Step& step, const RunFolder& folder);

} // namespace dscheckpoint::checkpoint
