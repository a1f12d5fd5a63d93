#include "checkpoint/run/framework_run.hpp"

#include "base/failure.hpp"
#include "checkpoint/run/step_copy.hpp"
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
                                 checked_options(root, options))),
      folder_(run_->folder()) {}

void FrameworkRun::with_context(const std::function<void(aio::Context&)>& work) const {
  aio::Context context(run_->options().save.io);
  work(context);
  for (const std::string& each : context.statistics().warnings) run_->options().on_warning(each);
}

void FrameworkRun::bring(aio::Context& context, const Step& step) const {
  fetch_step(context, step, folder_);
  run_->note_replaced(step.step);
}

bool FrameworkRun::is_superseded(std::uint64_t step) {
  aio::Context context(run_->options().save.io);
  return run_->holds_another_lineage(context, step);
}

bool FrameworkRun::fetch(std::uint64_t step) {
  bool is_found = false;
  with_context([&](aio::Context& context) {
    const RunFolder mirror(store::Place(run_->options().mirror), folder_.naming());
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
    const std::optional<Step> there = folder_.describe(context, folder_.read_names(context), step);
    // If the ancestor already has the name, the caller has found it damaged. So is any copy of it
    // that was set aside, and only the mirror can help.
    const bool is_damaged = there && run_->descends_from(*there);
    if (const auto aside = is_damaged ? std::nullopt : ancestor_in(folder_, true)) {
      if (there) folder_.set_aside(context, *there);
      store::rename_folder(context, aside->path, folder_.path_of(step));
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
    if (options.mirror.empty() && !folder_.exists(context)) return;
    Candidates candidates(context, folder_, options.on_warning, options.mirror, wanted);
    while (const Step* next = candidates.next()) {
      const Step step = *next;
      const bool is_fetched = step.in_mirror && !step.plain;
      const aio::Path path = is_fetched ? folder_.path_of(step.step) : step.path;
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

void FrameworkRun::claim() {
  with_context([&](aio::Context& context) { run_->claim(context, {}); });
}

void FrameworkRun::mark_if_aside(const aio::Path& folder) {
  const std::string name = to_utf8(folder.filename());
  if (!folder_.is_aside_name(name)) return;
  with_context([&](aio::Context& context) {
    RunFolder(store::Place(folder.parent_path()), folder_.naming())
        .mark_resumed(context, name, run_->options().on_warning);
  });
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
