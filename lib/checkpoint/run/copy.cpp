#include "dscheckpoint/copy.hpp"

#include "base/failure.hpp"
#include "checkpoint/copy/checkpoint_copy.hpp"
#include "checkpoint/run/step_copy.hpp"

namespace dscheckpoint {
namespace checkpoint {
namespace {

CopyResult copy_run(aio::Context& context, const RunFolder& from, const RunFolder& to,
                    const CopyOptions& options) {
  const std::vector<Step> steps = from.list(context);
  copy_marks(context, from, to, options.overwrite, "Choose another path, or ask to overwrite");
  CopyResult result;
  std::vector<Fault> faults;
  for (const Step& step : steps) {
    try {
      if (step.fault) throw Error(*step.fault);
      if (step.status != StepStatus::complete) fail(ErrorKind::incomplete, "it was not committed");
      copy_step(context, step.path, to.path_of(step.step), options, result,
                options.overwrite ? ChangedFiles::replace : ChangedFiles::report);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::incomplete) {
        context.warn(text("step {} was not copied: {}", step.step, error.what()));
        continue;
      }
      // What stops the whole copy comes first.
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
  const aio::Path from = store::locate(context, source);
  const aio::Path to = store::locate(context, destination);
  if (store::key_of(from) == store::key_of(to))
    refuse("{} cannot be copied to itself", to_utf8(from));
  return context.with_statistics([&] {
    if (!store::read_seal(context, from)) {
      store::open(context, from)->check_present();
      const checkpoint::RunFolder run(from);
      if (!run.read_names(context).steps.empty()) {
        return checkpoint::copy_run(context, run, checkpoint::RunFolder(to), options);
      }
    }
    CopyResult result;
    checkpoint::copy_checkpoint(context, store::open_stored(context, from), to, options, result);
    return result;
  });
}

} // namespace dscheckpoint
