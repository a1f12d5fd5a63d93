#include "dscheckpoint/manager.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "checkpoint/group_restore.hpp"
#include "checkpoint/group_save.hpp"
#include "checkpoint/writer.hpp"

#include "aio/location.hpp"
#include <algorithm>
#include <cmath>
#include <cstdio>

namespace dscheckpoint {
namespace {

// The steps that `rules` keep, of sound ones that are listed from the oldest save to the latest.
std::set<std::uint64_t> steps_to_keep(std::vector<StepInfo> steps, const Retention& rules) {
  std::set<std::uint64_t> kept;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    const bool recent = steps.size() - i <= rules.keep_last;
    const bool milestone = rules.keep_every != 0 && steps[i].step % rules.keep_every == 0;
    if (recent || milestone) kept.insert(steps[i].step);
  }
  std::erase_if(steps,
                [](const StepInfo& info) { return !info.metric || std::isnan(*info.metric); });
  std::ranges::stable_sort(steps, {}, [&](const StepInfo& info) {
    return rules.higher_is_better ? -*info.metric : *info.metric;
  });
  for (std::size_t i = 0; i < std::min(steps.size(), rules.keep_best); ++i)
    kept.insert(steps[i].step);
  return kept;
}

void print_warning(const std::string& message) {
  static_cast<void>(std::fprintf(stderr, "dscheckpoint: %s\n", printable(message).c_str()));
}

} // namespace

// The queue runs one task at a time, and the caller's thread comes here only when it is empty.
struct Manager::State : std::enable_shared_from_this<State> {
  State(const aio::Path& root, ManagerOptions settings)
      : folder(root), options(std::move(settings)) {
    options.save.overwrite = false;
    options.save.base.clear();
  }

  SaveResult save(std::uint64_t step, const Contents& contents, std::optional<double> metric) {
    aio::Context context(options.save.io);
    return context.with_statistics([&] { return save(context, step, contents, metric); });
  }

  SaveResult save(aio::Context& context, std::uint64_t step, const Contents& contents,
                  std::optional<double> metric) {
    SaveOptions settings = options.save;
    const RunRecord record = prepare(context, step, metric, settings, {});
    SaveResult result =
        checkpoint::write(context, contents, folder.path_of(step), settings, record);
    rotate(context, step);
    return result;
  }

  std::shared_ptr<checkpoint::GroupSave> group_save(std::uint64_t step,
                                                    std::optional<double> metric) {
    const auto before = [self = shared_from_this(), step,
                         metric](aio::Context& context, const checkpoint::Turn& turn,
                                 SaveOptions& settings, std::optional<RunRecord>& run) {
      run = self->prepare(context, step, metric, settings, {turn.job_id});
    };
    const auto after = [self = shared_from_this(), step](aio::Context& context) {
      self->rotate(context, step);
    };
    return std::make_shared<checkpoint::GroupSave>(folder.path_of(step), options.save,
                                                   checkpoint::Duties{before, after});
  }

  // Makes the folder ready for a step, and decides what it may replace and build on.
  RunRecord prepare(aio::Context& context, std::uint64_t step, std::optional<double> metric,
                    SaveOptions& settings, const checkpoint::Spared& spared) {
    aio::NewDirectories root(context, folder.root());
    RunRecord record{folder.claim(context), step, 1, metric};
    root.keep();
    folder.collect(context, false, spared);
    for (const StepInfo& info : folder.list(context)) {
      if (info.owned) record.sequence = std::max(record.sequence, info.sequence + 1);
      // A manifest that can be read and is another's protects its folder, even a damaged one.
      if (info.step == step) settings.overwrite = info.owned || info.created.empty();
      if (options.incremental && info.owned && is_sound(info)) settings.base = info.path;
    }
    return record;
  }

  [[nodiscard]] bool is_sound(const StepInfo& info) const {
    return info.status == StepStatus::complete && !found_damaged.contains(info.step);
  }

  // The save has succeeded whatever happens here, and the next one tries again.
  void rotate(aio::Context& context, std::uint64_t saved_step) {
    found_damaged.erase(saved_step);
    if (options.retention.keep_last == 0) return;
    std::vector<StepInfo> steps;
    checkpoint::tidying(context, [&] { steps = folder.list(context); });
    // A damaged one takes no sound one's place. It is left for its owner to examine.
    std::erase_if(steps, [&](const StepInfo& info) { return !info.owned || !is_sound(info); });
    const std::set<std::uint64_t> kept = steps_to_keep(steps, options.retention);
    for (const StepInfo& info : steps) {
      if (info.step == saved_step || kept.contains(info.step)) continue;
      checkpoint::tidying(context, [&] { checkpoint::delete_checkpoint(context, info.path); });
    }
  }

  checkpoint::RunFolder folder;
  ManagerOptions options;
  std::set<std::uint64_t> found_damaged; // by restore_latest()
};

Manager::Manager(const std::filesystem::path& root, const ManagerOptions& options)
    : state_(std::make_shared<State>(aio::locate(root), options)),
      queue_(checkpoint::SaveQueue::make(options.background)) {
  static_cast<void>(aio::Context(options.save.io)); // refuses bad options at once
  checkpoint::check_options(options.save);
  const Retention& rules = options.retention;
  if (rules.keep_last == 0 && (rules.keep_every != 0 || rules.keep_best != 0)) {
    refuse("keep_every and keep_best need keep_last, as without it every checkpoint is kept");
  }
  if (!options.on_warning) state_->options.on_warning = print_warning;
}

SaveResult Manager::save(std::uint64_t step, const Contents& contents,
                         std::optional<double> metric) {
  if (checkpoint::has_group(state_->options.save)) {
    return state_->group_save(step, metric)->run(contents, queue_.get());
  }
  queue_->wait();
  return state_->save(step, contents, metric);
}

PendingSave Manager::save_async(std::uint64_t step, Contents contents, std::optional<double> metric,
                                const Deferred& deferred) {
  const ManagerOptions& options = state_->options;
  if (checkpoint::has_group(options.save)) {
    return state_->group_save(step, metric)
        ->start(*queue_, std::move(contents), deferred, options.incremental);
  }
  const auto write = [state = state_, step, metric](const Contents& captured) {
    return state->save(step, captured, metric);
  };
  return queue_->add(std::move(contents), deferred,
                     {write, options.save.io.threads, options.incremental});
}

std::optional<std::uint64_t>
Manager::restore_latest(const std::function<void(std::uint64_t step, const Reader&)>& load) {
  if (checkpoint::has_group(state_->options.save)) {
    return checkpoint::restore_together(
        state_->folder, state_->options,
        {[&] { queue_->wait(); }, load,
         [&](std::uint64_t step) { state_->found_damaged.insert(step); }});
  }
  queue_->wait();
  const IoOptions& io = state_->options.save.io;
  aio::Context context(io);
  checkpoint::RunFolder& folder = state_->folder;
  if (!aio::status_if_present(context, folder.root(), aio::Links::keep)) return std::nullopt;
  const auto use = [&](const StepInfo& info) {
    amending([&] { load(info.step, Reader(info.path, io)); },
             [&](const Fault& fault) {
               if (fault.kind == ErrorKind::damaged) state_->found_damaged.insert(info.step);
             });
  };
  const std::optional<StepInfo> found =
      checkpoint::use_latest(folder.root(), folder.list(context), use, state_->options.on_warning);
  return found ? std::optional(found->step) : std::nullopt;
}

std::filesystem::path Manager::path_of(std::uint64_t step) const {
  return state_->folder.path_of(step);
}

void Manager::check() { queue_->check(); }

void Manager::wait() { queue_->wait(); }

} // namespace dscheckpoint
