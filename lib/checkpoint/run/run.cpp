#include "checkpoint/run/run.hpp"

#include "aio/worker_group.hpp"
#include "base/failure.hpp"
#include "store/manifest.hpp"

#include <algorithm>
#include <chrono>

namespace dscheckpoint::checkpoint {
namespace {

std::uint64_t clock_us() {
  namespace chrono = std::chrono;
  const auto since = chrono::system_clock::now().time_since_epoch();
  return std::max<std::int64_t>(0, chrono::duration_cast<chrono::microseconds>(since).count());
}

// A request to a bucket looks for signals, and a signal handler may save. On the thread that holds
// the writer's mutex, that save would wait for ever.
void away_from_signals(aio::Context& context, const aio::Path& root,
                       const std::function<void()>& work) {
  if (store::is_file_path(root)) return work();
  aio::WorkerGroup(context, "list", 0).run(1, [&](unsigned /*worker*/) { work(); });
}

} // namespace

Run::Run(const aio::Path& root, ManagerOptions options)
    : folder_(root), options_(std::move(options)), cache_(root) {
  const std::shared_ptr<Group>& group = options_.save.group;
  if (options_.mirror.empty() || (group && group->rank() != 0)) return;
  mirror_ = std::make_shared<Mirror>(root, options_);
  uploader_ = Uploader::make(options_.mirror, options_.save.io, options_.retention.keep_last,
                             std::bind_front(&Mirror::upload, mirror_));
}

Duties Run::begin_save(std::uint64_t step, std::optional<double> metric) {
  tell_of_mirror();
  std::unique_lock lock(mutex_);
  const auto save = std::make_shared<Save>(Save{++call_count_, step, metric});
  const bool may_go_back = !last_step_ || step < *last_step_;
  lock.unlock();
  const std::shared_ptr<Group>& group = options_.save.group;
  if (may_go_back && (!group || group->rank() == 0)) warn_of_higher_steps(*save);
  lock.lock();
  last_step_ = step;

  const auto self = shared_from_this();
  return {
      .before =
          [self, save](aio::Context& context, SaveOptions& settings, const store::Spared& spared) {
            RunRecord record;
            away_from_signals(context, self->folder_.root(),
                              [&] { record = self->prepare(context, save, settings, spared); });
            return record;
          },
      .may_replace =
          [self, save] {
            const std::lock_guard held(self->mutex_);
            return save->overlapped;
          },
      .after =
          [self, save](aio::Context& context) {
            away_from_signals(context, self->folder_.root(), [&] { self->rotate(context, *save); });
          }};
}

void Run::note_damaged(const Step& step) {
  if (step.in_mirror) return mirror_->note_damaged(step.step);
  const std::lock_guard lock(mutex_);
  found_damaged_.insert(step.step);
}

void Run::note_resumed(const Step& step, std::uint64_t highest_sequence) {
  if (!uploader_ || !step.of_this_run) return;
  const std::lock_guard lock(mutex_);
  last_sequence_ = std::max(last_sequence_, highest_sequence);
  mirrored_id_ = step.run_id;
  if (!step.in_mirror) uploader_->add({step.step}); // the last launch may have ended before that
}

void Run::tell_of_mirror() const {
  if (!uploader_) return;
  for (const std::string& warning : uploader_->take_warnings()) options_.on_warning(warning);
}

void Run::wait_for_mirror() {
  uploader_->wait(options_.background.on_wait);
  aio::Context context(options_.save.io);
  away_from_signals(context, folder_.root(), [&] { // for the step that its upload has held back
    const std::lock_guard lock(mutex_);
    std::erase_if(unfinished_, [](const auto& save) { return save.expired(); });
    cache_.expire();
    if (last_save_ && unfinished_.empty()) delete_surplus(context, *last_save_);
  });
  for (const std::string& warning : context.statistics().warnings) options_.on_warning(warning);
  tell_of_mirror();
}

void Run::send_to_mirror(std::uint64_t step) {
  mirror_->note_saved(step);
  std::vector<std::uint64_t> steps;
  if (!last_save_) { // those of earlier launches may not have arrived
    steps = divide_steps(cache_, mirror_->rules(), std::bind_front(&Run::is_sound, this)).kept;
    std::erase(steps, step);
  }
  steps.push_back(step);
  uploader_->add(steps);
}

// Only sound steps count for retention. A damaged one is kept, for its owner to examine.
bool Run::is_sound(const Step& step) const {
  return step.owned && step.status == StepStatus::complete && !found_damaged_.contains(step.step);
}

void Run::warn_of_higher_steps(const Save& save) {
  aio::Context context(options_.save.io);
  const RunFolder folder(folder_.root());
  std::vector<Step> found;
  try {
    const RunFolder::Names names = folder.read_names(context);
    for (const std::uint64_t number : names.steps) {
      std::optional<Step> step =
          number > save.step ? folder.describe(context, names, number) : std::nullopt;
      if (step) found.push_back(std::move(*step));
    }
  } catch (const Error&) {
    return; // there is no folder yet, or the save itself will meet the failure
  }
  std::vector<std::uint64_t> higher;
  std::unique_lock lock(mutex_);
  for (const Step& step : found) {
    const bool at_risk = options_.retention.keep_last != 0 || !saved_here_.contains(step.step);
    if (at_risk && is_sound(step) && !warned_of_.contains(step.step)) higher.push_back(step.step);
  }
  if (higher.empty()) return;
  lock.unlock();
  options_.on_warning(higher_steps_warning(save, higher));
  lock.lock();
  for (const std::uint64_t step : higher) warned_of_.try_emplace(step, save.call);
}

std::string Run::higher_steps_warning(const Save& save,
                                      const std::vector<std::uint64_t>& higher) const {
  return text("saving step {} in {}, which holds {}, up to step {}. The latest step is the one "
              "saved last, so {}. To keep them, move or rename their folders, or give this run a "
              "folder of its own",
              save.step, to_utf8(folder_.root()), counted(higher.size(), "higher step"),
              std::ranges::max(higher),
              options_.retention.keep_last != 0
                  ? "keep_last will delete them as older ones"
                  : "a resume will pass over them, and saving them again will replace them");
}

// Makes the folder ready for a step, and decides what it may replace and build on.
RunRecord Run::prepare(aio::Context& context, const std::shared_ptr<Save>& save,
                       SaveOptions& settings, const store::Spared& spared) {
  const std::lock_guard lock(mutex_);
  RunRecord record{{}, save->step, last_sequence_ + 1, save->metric};
  store::open(context, folder_.root())->with_place([&] {
    if (!mirrored_id_.empty() && !folder_.is_marked(context, mirrored_id_)) {
      folder_.mark(context, mirrored_id_);
    }
    record.id = cache_.update(context, save->step, spared);
  });
  if (mirror_) mirrored_id_ = record.id;
  const Step* base = nullptr;
  for (const Step* step : cache_.steps()) {
    if (step->of_this_run) record.sequence = std::max(record.sequence, step->sequence + 1);
    if (is_sound(*step)) base = step;
  }
  // Some sequence numbers could not be read, or may be in the mirror alone. The time in
  // microseconds is above any count of saves.
  if (!cache_.knows_order() || mirror_) record.sequence = std::max(record.sequence, clock_us());
  last_sequence_ = record.sequence;
  if (options_.incremental && base != nullptr) settings.base = base->path;

  if (const Step* earlier = cache_.find(save->step)) {
    if (earlier->status == StepStatus::unreadable) throw Error(earlier->fault.value());
    // A manifest that can be read and is another's protects its folder, even a damaged one.
    settings.overwrite = earlier->owned || !earlier->has_manifest();
    if (earlier->owned && !record.metric) record.metric = earlier->metric;
  }
  std::erase_if(unfinished_, [](const auto& other) { return other.expired(); });
  for (const std::weak_ptr<Save>& entry : unfinished_) {
    const std::shared_ptr<Save> other = entry.lock();
    if (other && other->step == save->step) other->overlapped = save->overlapped = true;
  }
  unfinished_.push_back(save);
  return record;
}

// The save has succeeded whatever happens here, and the next one tries again.
void Run::rotate(aio::Context& context, const Save& save) {
  const std::lock_guard lock(mutex_);
  std::erase_if(unfinished_, [&](const auto& entry) { return entry.lock().get() == &save; });
  found_damaged_.erase(save.step);
  warned_of_.erase(save.step);
  saved_here_.insert(save.step);
  cache_.expire();
  cache_.refresh(context, save.step);
  if (mirror_) send_to_mirror(save.step);
  last_save_ = save;
  delete_surplus(context, save);
}

void Run::delete_surplus(aio::Context& context, const Save& save) {
  if (options_.retention.keep_last == 0) return;
  std::vector<std::uint64_t> unannounced;
  for (const std::uint64_t step :
       find_surplus(context, cache_, options_.retention, std::bind_front(&Run::is_sound, this))) {
    if (step == save.step) continue;
    if (step > save.step) {
      // A higher step of an earlier launch is kept for one save after the warning, so that the user
      // has time to move it.
      const auto [warning, is_new] = warned_of_.try_emplace(step, save.call);
      if (is_new) unannounced.push_back(step);
      if (is_new || (warning->second >= save.call && !saved_here_.contains(step))) continue;
    }
    if (uploader_ && !uploader_->release(step)) continue;
    store::tidying(context,
                   [&] { store::open(context, folder_.path_of(step))->delete_checkpoint(); });
    cache_.forget(step);
    saved_here_.erase(step);
    warned_of_.erase(step);
  }
  if (!unannounced.empty()) context.warn(higher_steps_warning(save, unannounced));
}

} // namespace dscheckpoint::checkpoint
