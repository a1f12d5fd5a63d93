#include "dscheckpoint/copy.hpp"

#include "base/failure.hpp"
#include "checkpoint/copy/checkpoint_copy.hpp"
#include "checkpoint/run/step_copy.hpp"
#include "checkpoint/run/step_index.hpp"

#include <algorithm>

namespace dscheckpoint {
namespace checkpoint {
namespace {

// Copies the run marks, so that a Manager takes the copied steps for its own. Returns the listing
// of `to`.
RunFolder::Names copy_marks(aio::Context& context, const RunFolder& from, const RunFolder& to,
                            bool may_mix) {
  const std::set<std::string> ours = from.marks(context, from.read_names(context));
  RunFolder::Names names;
  store::open(context, to.root())->with_place([&] {
    names = to.read_names(context);
    if (!may_mix && !std::ranges::includes(ours, to.marks(context, names))) {
      throw Error(Fault{.kind = ErrorKind::exists,
                        .cause = "it holds another run, whose steps would mix with these",
                        .operation = "copy",
                        .path = to_utf8(to.root()),
                        .advice = "Choose another path, or ask to overwrite"});
    }
    for (const std::string& id : ours) {
      if (names.run_ids.insert(id).second) to.mark(context, id);
    }
  });
  return names;
}

// Whether the copy of `step` may replace what `to` has under that name. An earlier save of the same
// run is replaced if it is an ancestor, and otherwise set aside. Anything else needs the user's
// `overwrite`.
bool may_overwrite(aio::Context& context, const RunFolder& to, const RunFolder::Names& names,
                   const Step& step) {
  if (!std::ranges::binary_search(names.steps, step.step)) return false;
  const std::optional<Step> there = to.describe(context, names, step.step);
  return there && there->owned && !step.run_id.empty() && there->run_id == step.run_id &&
         there->sequence < step.sequence && to.make_way(context, *there, step.lineage);
}

CopyResult copy_run(aio::Context& context, const RunFolder& from, const RunFolder& to,
                    const CopyOptions& options) {
  const std::vector<Step> steps = from.list(context);
  RunFolder::Names names = copy_marks(context, from, to, options.overwrite);
  remove_index(context, to, names);
  CopyResult result;
  std::vector<Fault> faults;
  for (const Step& step : steps) {
    try {
      if (step.is_aside && &step != latest_own(steps)) {
        fail(ErrorKind::incomplete, text("it was set aside as {}", step.name));
      }
      if (step.fault) throw Error(*step.fault);
      if (step.status != StepStatus::complete) fail(ErrorKind::incomplete, "it was not committed");
      if (step.plain) {
        refuse("{} has no manifest, as the framework wrote it by itself; copy it with cp -r",
               to_utf8(step.path));
      }
      CopyOptions settings = options;
      settings.overwrite = options.overwrite || may_overwrite(context, to, names, step);
      copy_step(context, step.place(), to.path_of(step.step), settings, result,
                options.overwrite ? ChangedFiles::replace : ChangedFiles::report);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::incomplete) {
        context.warn(text("step {} was not copied: {}", step.step, error.what()));
        continue;
      }
      // A fault that stops the whole copy is reported first.
      const bool stops = error.kind() == ErrorKind::io || error.kind() == ErrorKind::interrupted;
      faults.insert(stops ? faults.begin() : faults.end(), error.faults().begin(),
                    error.faults().end());
      if (stops) break;
    }
  }
  if (!faults.empty()) throw Error(std::move(faults));
  return result;
}

} // namespace
} // namespace checkpoint

CopyResult copy_checkpoints(const std::filesystem::path& source,
                            const std::filesystem::path& destination, const CopyOptions& options) {
  aio::Context context(options.io);
  const store::Place from = store::locate(context, source);
  const store::Place to = store::locate(context, destination);
  if (store::key_of(from) == store::key_of(to))
    refuse("{} cannot be copied to itself", to_utf8(from));
  return context.with_statistics([&] {
    if (!store::read_stamp(context, from)) {
      store::open(context, from)->check_present();
      const auto run = checkpoint::RunFolder::detect(context, from);
      if (!run.read_names(context).steps.empty()) {
        return checkpoint::copy_run(context, run, checkpoint::RunFolder(to, run.naming()), options);
      }
    }
    CopyResult result;
    checkpoint::copy_checkpoint(context, store::open_stored(context, from), to, options, result);
    return result;
  });
}

} // namespace dscheckpoint
