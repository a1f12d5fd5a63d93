#include "checkpoint/run/mirror.hpp"

#include "base/failure.hpp"
#include "checkpoint/run/step_copy.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {

Mirror::Mirror(const RunFolder& folder, const ManagerOptions& options,
               std::shared_ptr<UploadTeam> team)
    : from_(folder.root(), folder.naming()),
      to_(store::Place(options.mirror), folder.naming()), rules_{options.retention},
      verify_(options.save.verify), team_(std::move(team)), cache_(to_) {
  if (options.mirror_keep_last != 0) rules_.keep_last = options.mirror_keep_last;
}

void Mirror::follow(Launch launch) {
  const std::lock_guard lock(mutex_);
  if (launch.id != launch_.id) takeover_.reset();
  launch_ = std::move(launch);
}

void Mirror::throw_if_taken_over() {
  const std::lock_guard lock(mutex_);
  if (takeover_) throw Error(takeover_->faults());
}

void Mirror::note_earlier(const std::vector<std::uint64_t>& steps) {
  const std::lock_guard lock(mutex_);
  earlier_.insert(steps.begin(), steps.end());
}

void Mirror::note_saved(std::uint64_t step) {
  const std::lock_guard lock(mutex_);
  earlier_.erase(step);
  found_damaged_.erase(step);
}

void Mirror::note_damaged(std::uint64_t step) {
  const std::lock_guard lock(mutex_);
  found_damaged_.insert(step);
}

Launch Mirror::current_launch() {
  const std::lock_guard lock(mutex_);
  return launch_;
}

bool Mirror::is_damaged(std::uint64_t step) {
  const std::lock_guard lock(mutex_);
  return found_damaged_.contains(step);
}

bool Mirror::is_earlier(std::uint64_t step) {
  const std::lock_guard lock(mutex_);
  return earlier_.contains(step) && !found_damaged_.contains(step);
}

void Mirror::take_over(aio::Context& context) { claim(context, current_launch()); }

// Checks that the launch may write to the mirror, takes the mirror over on the first call, and
// returns its listing. A launch that has only resumed may be a reader, so it takes nothing over.
RunFolder::Names Mirror::claim(aio::Context& context, const Launch& launch) {
  const std::lock_guard lock(claim_mutex_);
  RunFolder::Names names;
  store::open(context, to_.root())->with_place([&] {
    names = to_.read_names(context);
    const bool is_held = mark_.is_held_by(launch.id);
    if (is_held) {
      yield_to_rival(context, names, std::nullopt);
      check_writer(names);
    } else if (std::ranges::count(names.writers, launch.folder_mark) != 0) {
      throw Error(Fault{.cause = text("it is the same folder as the run {}", to_utf8(from_.root())),
                        .operation = claiming_mirror,
                        .path = to_utf8(to_.root()),
                        .advice = "Choose a mirror on another volume, or a bucket"});
    }
    if (!is_held) is_contested_ = names.steps.empty();
    share_marks(context, names, launch);
    if (!launch.folder_mark.empty()) mark_.hold(context, to_, names, launch.id);
    // A rival may have committed between the listing and the marks.
    if (!is_held && is_contested_) yield_to_rival(context, to_.read_names(context), std::nullopt);
  });
  return names;
}

void Mirror::check_writer(const RunFolder::Names& names) {
  try {
    mark_.check(to_, names);
  } catch (const Error& error) {
    note_takeover(error);
    throw;
  }
}

void Mirror::note_takeover(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (mark_.is_held_by(launch_.id)) takeover_ = error;
}

std::set<std::string> Mirror::own_run_ids(aio::Context& context) const {
  return from_.marks(context, from_.read_names(context));
}

bool Mirror::has_committed_step(aio::Context& context, const RunFolder::Names& names,
                                const std::function<bool(const Step&)>& counts) const {
  const RunFolder place(to_.root(), to_.naming());
  return std::ranges::any_of(names.steps, [&](std::uint64_t number) {
    const std::optional<Step> step = place.describe(context, names, number);
    return step && (step->status == StepStatus::complete || step->fault) && counts(*step);
  });
}

// Gives the mirror the folder's run marks, so that it is the same run when it is opened by itself.
// Throws if the mirror holds steps of another run.
void Mirror::share_marks(aio::Context& context, RunFolder::Names& names, const Launch& launch) {
  const std::set<std::string> ours = own_run_ids(context);
  const auto is_ours = [&](const std::string& id) { return ours.contains(id); };
  if (std::ranges::none_of(names.run_ids, is_ours)) {
    const std::set<std::string> theirs = to_.marks(context, names);
    // In a mirror without a run mark, only a resume shows that a framework's steps are this run's.
    const bool may_be_others = !theirs.empty() || (to_.naming().is_frameworks() && !launch.resumed);
    if (may_be_others) {
      if (has_committed_step(context, names, [](const Step&) { return true; })) {
        throw Error(another_run_in(to_.root()));
      }
      is_contested_ = true;
    }
    for (const std::string& id : theirs) to_.unmark(context, id); // that job has committed nothing
  }
  for (const std::string& id : ours) {
    if (names.run_ids.insert(id).second) to_.mark(context, id);
  }
}

// Throws if another run has committed a step in a contested mirror. It first removes this launch's
// marks and its `uploaded` step, so that the other run can go on.
void Mirror::yield_to_rival(aio::Context& context, const RunFolder::Names& names,
                            std::optional<std::uint64_t> uploaded) {
  if (!is_contested_ || names.steps.empty()) return;
  const std::set<std::string> ours = own_run_ids(context);
  std::string rival;
  const auto is_rivals = [&](const Step& step) {
    rival = step.run_id;
    return !rival.empty() && !ours.contains(rival);
  };
  if (!has_committed_step(context, names, is_rivals)) return;
  if (uploaded) RunFolder::remove(context, to_.path_of(*uploaded), false);
  if (!names.run_ids.contains(rival)) to_.mark(context, rival); // share_marks() has removed it
  for (const std::string& id : ours) {
    if (names.run_ids.contains(id)) to_.unmark(context, id);
  }
  if (std::ranges::count(names.writers, mark_.name()) != 0) {
    store::open(context, to_.root())->remove(mark_.name());
  }
  const Fault refusal = another_run_in(to_.root());
  note_takeover(Error(refusal));
  throw Error(refusal);
}

// Runs after each commit. Each of two rivals lists the mirror after its own commit, so at least one
// sees the other's step and yields. A launch that sees none has won, and undoes what a rival may
// have done to the marks.
void Mirror::end_contest(aio::Context& context, const Launch& launch, std::uint64_t uploaded) {
  if (!is_contested_) return;
  const RunFolder::Names names = to_.read_names(context);
  yield_to_rival(context, names, uploaded);
  const std::set<std::string> ours = own_run_ids(context);
  const std::set<std::string> found = to_.marks(context, names);
  if (found != ours) {
    for (const std::string& id : ours) {
      if (!found.contains(id)) to_.mark(context, id);
    }
    for (const std::string& id : found) {
      if (!ours.contains(id)) to_.unmark(context, id);
    }
    if (mark_.is_held_by(launch.id)) (mark_ = {}).hold(context, to_, names, launch.id);
  }
  is_contested_ = false;
}

void Mirror::upload(aio::Context& context, std::uint64_t step) {
  const std::optional<Step> source =
      RunFolder(from_.root(), from_.naming()).describe(context, {}, step);
  if (source && source->plain) return;
  const auto is_source = [&](const Step* copy) {
    return source && copy != nullptr && copy->status == StepStatus::complete &&
           is_same_save(*copy, *source);
  };
  if (is_earlier(step) && is_source(cache_.find(step))) return;
  const Launch launch = current_launch();
  cache_.update(context, claim(context, launch), step, {});
  const Step* there = cache_.find(step);
  if (is_earlier(step) && is_source(there)) return;

  const bool is_new = !is_source(there);
  if (is_new) cache_.before_writing(context, step);
  bool overwrite = !is_new;
  if (is_new && there != nullptr && source && source->has_manifest()) {
    Step own = *source;
    own.of_this_run = true;
    // The mirror has a later save.
    if (there->sequence > own.sequence && is_in(there->lineage, own)) return;
    if (there->run_id != own.run_id) claim(context, launch); // a rival may have just committed it
    overwrite = to_.make_way(context, *there, source->lineage);
  }
  CopyResult unused;
  copy_step(
      context, from_.path_of(step), to_.path_of(step), {.overwrite = overwrite, .verify = verify_},
      unused, ChangedFiles::replace, [&] { claim(context, launch); }, team_.get());
  {
    const std::lock_guard lock(claim_mutex_);
    end_contest(context, launch, step);
    if (source && source->launch == launch.id) mark_.remove_resume_marks(context, to_);
  }
  store::tidying(context, [&] { rotate(context, step); });
}

void Mirror::rotate(aio::Context& context, std::uint64_t uploaded) {
  cache_.expire();
  cache_.refresh(context, uploaded);
  const Launch launch = current_launch();
  if (!launch.has_committed) return;
  const IsSound is_sound = [&](const Step& step) {
    return step.owned && step.status == StepStatus::complete && is_in(launch.lineage, step) &&
           !is_damaged(step.step);
  };
  Rules rules = rules_;
  rules.pinned = launch.pinned;
  const std::vector<std::uint64_t> surplus = find_surplus(context, cache_, rules, is_sound);
  if (!surplus.empty()) claim(context, launch);
  for (const std::uint64_t step : surplus) {
    RunFolder::remove(context, to_.path_of(step), false);
    cache_.forget(step);
  }
  cache_.store_index(context);
}

} // namespace dscheckpoint::checkpoint
