#include "checkpoint/run/framework_run.hpp"

#include "base/failure.hpp"
#include "checkpoint/copy/checkpoint_copy.hpp"
#include "store/folders.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

const Naming& naming_with(std::string_view prefix) {
  const auto* const found = std::ranges::find(namings, prefix, &Naming::prefix);
  if (found == namings.end()) refuse("no run has steps that start with {}", quote(prefix));
  return *found;
}

} // namespace

FrameworkRun::FrameworkRun(const aio::Path& root, std::string_view prefix,
                           const ManagerOptions& options)
    : run_(std::make_shared<Run>(RunFolder(store::locate(root), naming_with(prefix)),
                                 checked_options(root, options))) {}

void FrameworkRun::with_context(const std::function<void(aio::Context&)>& work) const {
  aio::Context context(run_->options().save.io);
  work(context);
  for (const std::string& each : context.statistics().warnings) run_->options().on_warning(each);
}

// A framework takes any folder with a step's name for a whole step, so the copy gets that name
// last.
void FrameworkRun::bring(aio::Context& context, const Step& step) const {
  const RunFolder folder(run_->folder().root(), run_->folder().naming());
  store::build_folder(context, folder.path_of(step.step), [&](const aio::Path& fetched) {
    CopyResult unused;
    copy_checkpoint(context, store::open_stored(context, step.path), fetched, {}, unused);
    // Without its run's mark, the step would count as a copy from another run.
    if (step.of_this_run && !step.run_id.empty() &&
        !folder.read_names(context).run_ids.contains(step.run_id)) {
      folder.mark(context, step.run_id);
    }
    if (const std::optional<Step> there = folder.describe(context, {}, step.step)) {
      folder.set_aside(context, *there);
    }
  });
  run_->note_replaced(step.step);
}

bool FrameworkRun::is_superseded(std::uint64_t step) {
  aio::Context context(run_->options().save.io);
  const RunFolder folder(run_->folder().root(), run_->folder().naming());
  const std::optional<Step> there = folder.exists(context)
                                        ? folder.describe(context, folder.read_names(context), step)
                                        : std::nullopt;
  return there && run_->is_of_another_lineage(*there);
}

bool FrameworkRun::fetch(std::uint64_t step) {
  bool is_found = false;
  with_context([&](aio::Context& context) {
    const RunFolder folder(run_->folder().root(), run_->folder().naming());
    const RunFolder mirror(run_->options().mirror, folder.naming());
    const auto ancestor_in = [&](const RunFolder& place, bool must_be_aside) {
      std::optional<Step> found;
      if (place.root().empty() || !place.exists(context)) return found;
      for (const Step& each : place.list(context)) {
        if (each.step == step && each.status == StepStatus::complete &&
            (each.is_aside || !must_be_aside) && run_->descends_from(each)) {
          found = each;
        }
      }
      return found;
    };
    const std::optional<Step> there = folder.describe(context, folder.read_names(context), step);
    // If the name is the ancestor's already, that copy is damaged, as is any that was set aside.
    const bool is_damaged = there && run_->descends_from(*there);
    if (const auto aside = is_damaged ? std::nullopt : ancestor_in(folder, true)) {
      if (there) folder.set_aside(context, *there);
      store::rename_folder(context, aside->path, folder.path_of(step));
      is_found = true;
    } else if (const auto copy = ancestor_in(mirror, false); copy && !copy->plain) {
      bring(context, *copy);
      is_found = true;
    }
  });
  return is_found;
}

std::optional<aio::Path> FrameworkRun::resume(StepChoice wanted, const Check& check) {
  wanted.tries_damaged = true;
  std::optional<aio::Path> chosen;
  with_context([&](aio::Context& context) {
    const ManagerOptions& options = run_->options();
    const RunFolder& folder = run_->folder();
    if (options.mirror.empty() && !folder.exists(context)) return;
    Candidates candidates(context, RunFolder(folder.root(), folder.naming()), options.on_warning,
                          options.mirror, wanted);
    while (const Step* next = candidates.next()) {
      const Step step = *next;
      const bool is_fetched = step.in_mirror && !step.plain;
      const aio::Path path = is_fetched ? folder.path_of(step.step) : step.path;
      try {
        if (is_fetched) bring(context, step);
        check(path);
      } catch (const Error& error) {
        candidates.reject(error);
        run_->note_damaged(step);
        continue;
      }
      candidates.accept();
      run_->note_resumed(step, candidates);
      chosen = path;
      return;
    }
  });
  return chosen;
}

void FrameworkRun::start(bool is_fresh) {
  with_context([&](aio::Context& context) { run_->start(context, is_fresh); });
}

RunRecord FrameworkRun::prepare(std::uint64_t step) {
  run_->tell_of_mirror();
  prepared_ = std::make_shared<Run::Save>(Run::Save{step});
  SaveOptions settings;
  with_context([&](aio::Context& context) { run_->prepare(context, prepared_, settings, {}); });
  return settings.run.value();
}

void FrameworkRun::note_committed(std::optional<std::uint64_t> best) {
  with_context([&](aio::Context& context) { run_->note_committed(context, *prepared_, best); });
}

void FrameworkRun::delete_surplus() {
  with_context([&](aio::Context& context) { run_->delete_surplus(context); });
}

} // namespace dscheckpoint::checkpoint
