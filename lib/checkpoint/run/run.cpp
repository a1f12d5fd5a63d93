#include "checkpoint/run/run.hpp"

#include "aio/worker_group.hpp"
#include "base/failure.hpp"
#include "checkpoint/run/pruning.hpp"
#include "checkpoint/run/step_copy.hpp"
#include "store/saves.hpp"

#include <algorithm>
#include <chrono>
#include <cstdio>

namespace dscheckpoint::checkpoint {
namespace {

std::uint64_t clock_us() {
  namespace chrono = std::chrono;
  const auto since = chrono::system_clock::now().time_since_epoch();
  return std::max<std::int64_t>(0, chrono::duration_cast<chrono::microseconds>(since).count());
}

// Runs `work` on a worker thread if the run uses a bucket. A request to a bucket runs pending
// signal handlers, and a handler may save. On a thread that holds the run's mutex, that save would
// deadlock.
void away_from_signals(aio::Context& context, const Run& run, const std::function<void()>& work) {
  if (run.folder().root().is_local() && store::Place(run.options().mirror).is_local()) {
    return work();
  }
  aio::WorkerGroup(context, "list", 0).run(1, [&](unsigned /*worker*/) { work(); });
}

void print_warning(const std::string& message) {
  static_cast<void>(std::fprintf(stderr, "dscheckpoint: %s\n", printable(message).c_str()));
}

} // namespace

ManagerOptions checked_options(const aio::Path& root, ManagerOptions options) {
  static_cast<void>(aio::Context(options.save.io)); // refuses bad options at once
  check_options(options.save);
  check_pruning(options.pruning);
  const Retention& rules = options.retention;
  if (rules.keep_last == 0 && (rules.keep_every != 0 || rules.keep_best != 0)) {
    refuse("keep_every and keep_best need keep_last, as without it every checkpoint is kept");
  }
  if (!options.mirror.empty()) {
    options.mirror = store::locate(options.mirror);
    if (store::key_of(options.mirror) == store::key_of(root)) {
      refuse("the run {} cannot be its own mirror", to_utf8(options.mirror));
    }
  } else if (options.mirror_keep_last != 0) {
    refuse("mirror_keep_last needs a mirror");
  }
  options.save.overwrite = false;
  options.save.base.clear();
  if (!options.on_warning) options.on_warning = print_warning;
  return options;
}

Run::Run(RunFolder folder, ManagerOptions options)
    : folder_(std::move(folder)), options_(std::move(options)),
      team_(UploadTeam::make(folder_.root(), options_)), cache_(folder_), launch_{store::new_id()} {
  const std::shared_ptr<Group>& group = options_.save.group;
  if (options_.mirror.empty() || (group && group->rank() != 0)) return;
  mirror_ = std::make_shared<Mirror>(folder_, options_, team_);
  uploader_ = Uploader::make(options_.mirror, options_.save.io, options_.retention.keep_last,
                             std::bind_front(&Mirror::upload, mirror_));
}

void Run::note_damaged(const Step& step) {
  if (step.in_mirror) return mirror_->note_damaged(step.step);
  const std::lock_guard lock(mutex_);
  if (step.path == folder_.path_of(step.step)) found_damaged_.insert(step.step);
}

void Run::note_replaced(std::uint64_t step) {
  const std::lock_guard lock(mutex_);
  found_damaged_.erase(step);
}

void Run::note_resumed(const Step& step, const Candidates& found) {
  const std::lock_guard lock(mutex_);
  launch_ = {store::new_id(), step.of_this_run ? step.lineage : Lineage(), step.of_this_run};
  knows_parent_ = true;
  has_sent_ = false;
  last_prepared_ = last_committed_ = std::nullopt;
  last_sequence_ = std::max(last_sequence_, found.highest_sequence());
  if (!mirror_) return;
  if (step.in_mirror) known_ids_ = found.mirrors_marks();
  mirror_->follow(launch_);
  uploader_->note_arrived(found.mirrored_step());
  // The previous launch may have ended before it uploaded this step.
  if (step.of_this_run && !step.plain && step.path == folder_.path_of(step.step)) {
    uploader_->add({step.step});
  }
}

void Run::start(aio::Context& context, bool is_fresh) {
  away_from_signals(context, *this, [&] {
    const std::lock_guard lock(mutex_);
    knows_parent_ = true;
    is_fresh_ = is_fresh;
    if (!mirror_) return; // a job that never saves leaves the folder alone
    enter(context, UINT64_MAX, {});
    take_over_mirror(context);
  });
}

void Run::claim(aio::Context& context, const store::Spared& spared) {
  away_from_signals(context, *this, [&] {
    const std::lock_guard lock(mutex_);
    if (!mirror_ || launch_.resumed || last_prepared_) return;
    enter(context, UINT64_MAX, spared);
    take_over_mirror(context);
  });
}

// Throws if another launch has taken the folder over.
void Run::check_writer() {
  IoOptions io = options_.save.io;
  io.on_progress = nullptr;
  aio::Context context(io);
  const RunFolder::Names names = folder_.read_names(context);
  const std::lock_guard lock(mutex_);
  mark_.check(folder_, names);
}

// Takes the folder over, or checks that this launch is still its writer. Then updates the cache for
// a save of `step`.
void Run::enter(aio::Context& context, std::uint64_t step, const store::Spared& spared) {
  if (mirror_) mirror_->throw_if_taken_over();
  store::open(context, folder_.root())->with_place([&] {
    RunFolder::Names names = folder_.read_names(context);
    if (mark_.is_held_by(launch_.id)) mark_.check(folder_, names);
    std::set<std::string> ids = folder_.marks(context, names);
    if (ids.empty() && known_ids_.empty()) known_ids_ = {store::new_id()};
    for (const std::string& id : known_ids_) {
      if (ids.insert(id).second) folder_.mark(context, id);
      names.run_ids.insert(id);
    }
    known_ids_ = {known_ids_.empty() ? *ids.begin() : *known_ids_.begin()};
    mark_.hold(context, folder_, names, launch_.id);
    cache_.update(context, std::move(names), step, spared);
  });
  launch_.folder_mark = mark_.name();
  if (mirror_) mirror_->follow(launch_);
}

void Run::take_over_mirror(aio::Context& context) {
  try {
    mirror_->take_over(context);
  } catch (const Error& error) {
    // Only a refusal stops the launch. If the mirror is merely unreachable, the uploads retry and
    // report that.
    if (error.fault().operation == claiming_mirror || error.kind() == ErrorKind::interrupted) throw;
  }
}

// Guesses the parent of a launch that has not resumed. The script may have loaded a step by its
// path, so the launch continues the latest step if its first step is higher than all in the run. It
// does not if the highest step is superseded, since the script may have loaded either of the two.
void Run::find_lineage(aio::Context& context, std::uint64_t first_step) {
  std::vector<const Step*> own;
  do {
    own = cache_.steps();
    std::erase_if(own, [](const Step* step) { return !step->is_own_and_complete(); });
    if (own.empty()) return;
  } while (cache_.refresh(context, own.back()->step));
  const Step& highest = **std::ranges::max_element(own, {}, &Step::step);
  if (highest.step < first_step && is_in(own.back()->lineage, highest)) {
    launch_.lineage = own.back()->lineage;
  }
}

// Warns of the steps that this save supersedes, and of higher steps that retention will now delete.
// It runs at a launch's first save, and whenever the step number goes down.
void Run::warn_of_passed_steps(aio::Context& context, std::uint64_t step) {
  std::vector<const Step*> own = cache_.steps();
  std::erase_if(own, [&](const Step* each) {
    return !each->is_own_and_complete() || found_damaged_.contains(each->step);
  });
  const bool branches = !own.empty() && !is_in(launch_.lineage, *own.back());
  std::vector<std::uint64_t> ancestors;
  std::vector<std::uint64_t> others;
  for (const Step* each : own) {
    if (is_in(launch_.lineage, *each)) {
      if (each->step > step) ancestors.push_back(each->step);
    } else if (branches) {
      others.push_back(each->step);
    }
  }
  const auto warn = [&](const std::vector<std::uint64_t>& steps, std::string_view noun,
                        std::string_view outcome) {
    if (steps.empty()) return;
    context.warn(text("saving step {} in {}, which holds {}, up to step {}. A resume takes the "
                      "step that was saved last. {}",
                      step, to_utf8(folder_.root()), counted(steps.size(), noun),
                      std::ranges::max(steps), outcome));
  };
  warn(others, "other step",
       "This launch does not descend from those, so they stay until you run `dscheckpoint gc "
       "--superseded`");
  if (options_.retention.keep_last == 0) return;
  warn(ancestors, "higher step",
       "The new step descends from those, so retention will delete them as older ones");
}

Duties Run::begin_save(std::uint64_t step, std::optional<double> metric) {
  tell_of_mirror();
  const auto save = std::make_shared<Save>(Save{step, metric});
  const auto self = shared_from_this();
  return {
      .before =
          [self, save](aio::Context& context, SaveOptions& settings, const store::Spared& spared) {
            self->prepare(context, save, settings, spared);
          },
      .may_replace =
          [self, save] {
            const std::lock_guard held(self->mutex_);
            return save->overlapped;
          },
      .after =
          [self, save](aio::Context& context) {
            self->note_committed(context, *save, std::nullopt);
            self->send_to_mirror(save->step);
            self->delete_surplus(context);
          },
      .on_committed =
          [team = team_](const SaveResult& result) {
            if (team) team->note_saved(result.id, result.stored_bytes);
          }};
}

void Run::prepare(aio::Context& context, const std::shared_ptr<Save>& save, SaveOptions& settings,
                  const store::Spared& spared) {
  away_from_signals(context, *this, [&] {
    const std::lock_guard lock(mutex_);
    enter(context, save->step, spared);
    if (!knows_parent_) find_lineage(context, save->step);
    const std::vector<const Step*> steps = cache_.steps();
    // This cannot wait for the upload: once the folder has a step, it can no longer resume the run
    // that the mirror holds.
    if (mirror_ && !launch_.resumed && !last_prepared_) take_over_mirror(context);
    if (!last_prepared_ || save->step < *last_prepared_) warn_of_passed_steps(context, save->step);

    RunRecord record{*known_ids_.begin(), save->step, last_sequence_ + 1, save->metric};
    for (const Step* step : steps) {
      if (step->of_this_run) record.sequence = std::max(record.sequence, step->sequence + 1);
      if (options_.incremental && step->owned && step->is_own_and_complete() &&
          !found_damaged_.contains(step->step) && (step->step != save->step || is_sound(*step))) {
        settings.base = step->path;
      }
    }
    // A framework's step without a run record uses its step number as its sequence number, and the
    // new step must sort after those.
    if (folder_.naming().is_frameworks()) record.sequence = std::max(record.sequence, save->step);
    // Some sequence numbers were not read, or exist only in the mirror. The time in microseconds
    // exceeds any count of saves, so the new step still sorts last.
    if (!cache_.knows_order() || mirror_) record.sequence = std::max(record.sequence, clock_us());

    cache_.before_writing(context, save->step);
    if (const Step* there = cache_.find(save->step)) {
      if (is_sound(*there) && !record.metric) record.metric = there->metric;
      // User code may make a step's folder and put files into it before the framework saves there.
      const bool is_users = there->plain && there->fault && !found_damaged_.contains(save->step);
      settings.overwrite = is_users || folder_.make_way(context, *there, launch_.lineage);
    }
    if (record.metric) record.higher_is_better = options_.retention.higher_is_better;
    record.lineage = launch_.lineage = extended(launch_.lineage, launch_.id, record.sequence);
    knows_parent_ = true;
    last_sequence_ = record.sequence;
    last_prepared_ = save->step;
    record.before_commit = [run = weak_from_this()] {
      if (const std::shared_ptr<Run> self = run.lock()) self->check_writer();
    };
    settings.run = std::move(record);

    std::erase_if(unfinished_, [](const auto& other) { return other.expired(); });
    for (const std::weak_ptr<Save>& entry : unfinished_) {
      const std::shared_ptr<Save> other = entry.lock();
      if (other && other->step == save->step) other->overlapped = save->overlapped = true;
    }
    unfinished_.push_back(save);
  });
}

void Run::note_committed(aio::Context& context, const Save& save,
                         std::optional<std::uint64_t> pinned) {
  away_from_signals(context, *this, [&] {
    const std::lock_guard lock(mutex_);
    std::erase_if(unfinished_, [&](const auto& entry) { return entry.lock().get() == &save; });
    found_damaged_.erase(save.step);
    last_committed_ = save.step;
    launch_.has_committed = true;
    launch_.pinned = pinned;
    if (mirror_) mirror_->follow(launch_);
    mark_.remove_resume_marks(context, folder_);
    cache_.expire();
    cache_.refresh(context, save.step);
  });
}

void Run::send_to_mirror(std::uint64_t step) {
  if (!mirror_) return;
  const std::lock_guard lock(mutex_);
  mirror_->note_saved(step);
  std::vector<std::uint64_t> steps;
  if (!std::exchange(has_sent_, true)) { // earlier launches may have left steps unsent
    Rules rules = mirror_->rules();
    rules.pinned = launch_.pinned;
    steps = divide_steps(cache_, rules, std::bind_front(&Run::is_sound, this)).kept;
    std::erase_if(steps,
                  [&](std::uint64_t each) { return each == step || cache_.find(each)->plain; });
    mirror_->note_earlier(steps);
  }
  steps.push_back(step);
  uploader_->add(steps);
}

// Whether retention may count and delete the step. A damaged step stays, so that the user can
// examine it.
bool Run::is_sound(const Step& step) const {
  return step.owned && step.status == StepStatus::complete && is_in(launch_.lineage, step) &&
         !found_damaged_.contains(step.step);
}

std::vector<std::uint64_t> Run::ancestors() {
  const std::lock_guard lock(mutex_);
  return divide_steps(cache_, {}, std::bind_front(&Run::is_sound, this)).kept;
}

bool Run::descends_from(const Step& step) {
  const std::lock_guard lock(mutex_);
  return is_in(launch_.lineage, step);
}

bool Run::holds_another_lineage(aio::Context& context, std::uint64_t step) {
  const std::lock_guard lock(mutex_);
  if (!launch_.resumed && !is_fresh_) return false;
  RunFolder::Names names;
  if (last_prepared_) {
    names.run_ids = cache_.run_ids();
  } else if (folder_.exists(context)) {
    names = folder_.read_names(context);
  }
  const std::optional<Step> there = folder_.describe(context, names, step);
  return there && there->of_this_run && !is_in(launch_.lineage, *there);
}

void Run::delete_surplus(aio::Context& context) {
  away_from_signals(context, *this, [&] {
    const std::lock_guard lock(mutex_);
    store::tidying(context, [&] { delete_surplus_locked(context); });
  });
  prune_aged(context);
}

std::vector<Step> Run::steps_to_prune(aio::Context& context) {
  const std::lock_guard lock(mutex_);
  if (!last_committed_) return {};
  std::vector<std::uint64_t> ancestors =
      divide_steps(cache_, {}, std::bind_front(&Run::is_sound, this)).kept;
  std::ranges::reverse(ancestors);
  std::vector<Step> steps;
  std::uint64_t whole_count = 0;
  for (const std::uint64_t number : ancestors) {
    const auto is_candidate = [&](const Step* step) {
      return step != nullptr && is_sound(*step) && !is_pruned_of(*step, options_.pruning.drop) &&
             !unprunable_.contains(step->sequence);
    };
    // The cache may be out of date, and no step is pruned in favour of one that is gone.
    const bool stays_whole = whole_count < options_.pruning.keep_whole;
    if (stays_whole || is_candidate(cache_.find(number))) cache_.refresh(context, number);
    const Step* step = cache_.find(number);
    if (stays_whole) {
      whole_count += step != nullptr && is_sound(*step) && step->pruned.empty() ? 1 : 0;
    } else if (is_candidate(step) && !step->plain && number != last_committed_ &&
               !(uploader_ && uploader_->has_yet_to_send(number))) {
      steps.push_back(*step);
    }
  }
  if (!steps.empty()) mark_.check(folder_, folder_.read_names(context));
  return steps;
}

// The mutex is not held meanwhile. The step has been committed, so nothing interrupts this.
void Run::prune_aged(aio::Context& context) {
  if (options_.pruning.drop.empty()) return;
  IoOptions io = options_.save.io;
  io.on_progress = nullptr;
  io.cancellation = nullptr;
  aio::Context quiet(io);
  std::vector<Step> steps;
  store::tidying(quiet, [&] { steps = steps_to_prune(quiet); });
  for (const Step& step : steps) {
    try {
      PatternSet patterns(options_.pruning.drop);
      const bool has_any = has_prunable(quiet, step, patterns);
      std::unique_lock lock(mutex_);
      if (const auto unused = patterns.first_unmatched();
          unused && step.pruned.empty() && !std::exchange(told_of_pattern_, true)) {
        quiet.warn(text("nothing in {} matches {}, which was to be dropped", to_utf8(step.path),
                        quote(*unused)));
      }
      if (!has_any) {
        unprunable_.insert(step.sequence);
        continue;
      }
      const aio::Path base = std::exchange(last_pruned_, step.path);
      lock.unlock();
      prune_step(quiet, step, options_.pruning.drop, options_.save.compression,
                 options_.incremental && base != step.path ? base : aio::Path());
    } catch (const Error& error) {
      quiet.warn(text("step {} could not be pruned: {}", step.step, error.what()));
      if (error.kind() == ErrorKind::damaged) note_damaged(step);
    }
  }
  for (const std::string& warning : quiet.statistics().warnings) context.warn(warning);
}

void Run::delete_surplus_locked(aio::Context& context) {
  if (!last_committed_) return;
  const std::vector<std::uint64_t> surplus = find_surplus(
      context, cache_, {options_.retention, launch_.pinned}, std::bind_front(&Run::is_sound, this));
  if (!surplus.empty()) mark_.check(folder_, folder_.read_names(context));
  for (const std::uint64_t step : surplus) {
    if (step == last_committed_ || (uploader_ && !uploader_->release(step))) continue;
    store::tidying(context, [&] {
      RunFolder::remove(context, folder_.path_of(step), folder_.naming().is_frameworks());
    });
    cache_.forget(step);
  }
  cache_.store_index(context);
}

void Run::tell_of_mirror() const {
  if (!uploader_) return;
  for (const std::string& warning : uploader_->take_warnings()) options_.on_warning(warning);
}

void Run::stop_mirror() const {
  if (uploader_) uploader_->stop();
  if (team_) team_->stop();
}

void Run::wait_for_mirror() {
  if (team_) team_->finish(options_.background.on_wait);
  if (!uploader_) return;
  uploader_->wait(options_.background.on_wait);
  aio::Context context(options_.save.io);
  away_from_signals(context, *this, [&] { // retention has skipped any step being uploaded
    const std::lock_guard lock(mutex_);
    std::erase_if(unfinished_, [](const auto& save) { return save.expired(); });
    cache_.expire();
    if (unfinished_.empty()) store::tidying(context, [&] { delete_surplus_locked(context); });
  });
  prune_aged(context);
  for (const std::string& warning : context.statistics().warnings) options_.on_warning(warning);
  tell_of_mirror();
}

} // namespace dscheckpoint::checkpoint
