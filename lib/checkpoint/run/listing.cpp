// The functions that list and clean a run folder without a Manager.
#include "checkpoint/run/retention.hpp"
#include "store/folders.hpp"

#include <algorithm>

namespace dscheckpoint {
namespace checkpoint {
namespace {

// Lists the steps, and verifies the latest one if any is superseded. A launch may commit during
// that long read, so the steps are then listed again. The names are read first, because a launch
// removes its resume mark only after its commit.
std::vector<Step> list_for_removal(aio::Context& context, const RunFolder& folder, bool dry_run,
                                   RunFolder::Names& names) {
  for (std::optional<Step> verified;;) {
    names = folder.read_names(context);
    std::vector<Step> steps = folder.list(context);
    if (dry_run || std::ranges::none_of(steps, &StepInfo::superseded)) return steps;
    const Step& latest = *latest_own(steps);
    if (verified && (is_same_save(latest, *verified) || is_in(latest.lineage, *verified))) {
      return steps;
    }
    check_survivor(context, latest, "No superseded step was deleted");
    verified = latest;
  }
}

// Clears `superseded` for each step that has a resume mark and for its ancestors, with a warning.
void spare_resumed(aio::Context& context, const RunFolder& folder, const RunFolder::Names& names,
                   std::vector<Step>& steps) {
  for (const std::string& name : names.resumed) {
    const auto resumed = std::ranges::find(steps, name, &StepInfo::name);
    if (resumed == steps.end() || !resumed->superseded) continue;
    resumed->superseded = false;
    for (Step& step : steps) step.superseded = step.superseded && !is_in(resumed->lineage, step);
    context.warn(text("a launch has resumed {} and has not saved yet, so that step and its "
                      "ancestors stay. If that launch has ended, delete {} and try again",
                      name, to_utf8(folder.root() / RunFolder::resume_mark_of(name))));
  }
}

} // namespace
} // namespace checkpoint

std::string_view to_string(StepStatus status) {
  switch (status) {
  case StepStatus::complete: return "complete";
  case StepStatus::in_progress: return "in_progress";
  case StepStatus::abandoned: return "abandoned";
  case StepStatus::damaged: return "damaged";
  case StepStatus::unreadable: return "unreadable";
  }
  return "unknown";
}

Garbage collect_garbage(const std::filesystem::path& root, bool dry_run, const IoOptions& options) {
  aio::Context context(options);
  const auto folder = checkpoint::RunFolder::detect(context, store::locate(context, root));
  const checkpoint::RunFolder::Names names = folder.read_names(context);
  store::Collection collection{dry_run};
  folder.collect_leftovers(context, names, collection);
  for (const std::uint64_t step : names.steps) {
    store::commits(context, folder.path_of(step))->collect_saves(collection);
  }
  if (folder.naming().is_frameworks() && folder.root().is_local() && !dry_run) {
    store::clear_unfinished_folders(context, folder.root());
  }
  collection.garbage.statistics = context.statistics();
  return std::move(collection.garbage);
}

Garbage remove_superseded(const std::filesystem::path& root, bool dry_run,
                          const IoOptions& options) {
  aio::Context context(options);
  const auto folder = checkpoint::RunFolder::detect(context, store::locate(context, root));
  Garbage garbage;
  checkpoint::RunFolder::Names names;
  std::vector<checkpoint::Step> steps =
      checkpoint::list_for_removal(context, folder, dry_run, names);
  checkpoint::spare_resumed(context, folder, names, steps);
  for (const checkpoint::Step& step : steps) {
    if (!step.superseded || !(step.owned || step.is_aside)) continue;
    store::tidying(context, [&] {
      // Without its manifest, nothing tells a step's own files from the user's.
      const bool whole = folder.naming().is_frameworks() || !step.has_manifest();
      if (!dry_run) checkpoint::RunFolder::remove(context, step.place(), whole);
      garbage.files.push_back(step.path);
      garbage.size_bytes += step.stored_bytes;
    });
  }
  garbage.statistics = context.statistics();
  return garbage;
}

std::vector<StepInfo> list_run(const std::filesystem::path& root, const IoOptions& options) {
  aio::Context context(options);
  const auto steps =
      checkpoint::RunFolder::detect(context, store::locate(context, root)).list(context);
  return {steps.begin(), steps.end()};
}

} // namespace dscheckpoint
