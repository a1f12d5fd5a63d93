#include "checkpoint/run/mirror.hpp"

#include "base/failure.hpp"
#include "checkpoint/run/step_copy.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {

Mirror::Mirror(const RunFolder& folder, const ManagerOptions& options)
    : from_(folder.root(), folder.naming()),
      to_(options.mirror, folder.naming()), rules_{options.retention}, verify_(options.save.verify),
      cache_(to_) {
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

// A launch that has only resumed may be a reader, and so takes nothing over.
RunFolder::Names Mirror::claim(aio::Context& context, const Launch& launch) {
  const std::lock_guard lock(claim_mutex_);
  RunFolder::Names names;
  store::open(context, to_.root())->with_place([&] {
    names = to_.read_names(context);
    if (mark_.is_held_by(launch.id)) {
      check_writer(names);
    } else if (std::ranges::count(names.writers, launch.folder_mark) != 0) {
      throw Error(Fault{.cause = text("it is the same folder as the run {}", to_utf8(from_.root())),
                        .operation = claiming_mirror,
                        .path = to_utf8(to_.root()),
                        .advice = "Choose a mirror on another volume, or a bucket"});
    }
    share_marks(context, names, launch);
    if (!launch.folder_mark.empty()) mark_.hold(context, to_, names, launch.id);
  });
  return names;
}

void Mirror::check_writer(const RunFolder::Names& names) {
  try {
    mark_.check(to_, names);
  } catch (const Error& error) {
    const std::lock_guard lock(mutex_);
    if (mark_.is_held_by(launch_.id)) takeover_ = error;
    throw;
  }
}

// With the folder's marks, the mirror is the same run when it is opened by itself.
void Mirror::share_marks(aio::Context& context, RunFolder::Names& names,
                         const Launch& launch) const {
  const std::set<std::string> ours = from_.marks(context, from_.read_names(context));
  const auto is_ours = [&](const std::string& id) { return ours.contains(id); };
  if (std::ranges::none_of(names.run_ids, is_ours)) {
    const std::set<std::string> theirs = to_.marks(context, names);
    // Without any mark, a framework's steps can only be told to be this run's by a resume.
    const bool may_be_others = !theirs.empty() || (to_.naming().is_frameworks() && !launch.resumed);
    const RunFolder place(to_.root(), to_.naming());
    const auto is_committed = [&](std::uint64_t number) {
      const std::optional<Step> step = place.describe(context, names, number);
      return step && (step->status == StepStatus::complete || step->fault);
    };
    if (may_be_others && std::ranges::any_of(names.steps, is_committed)) {
      throw Error(another_run_in(to_.root()));
    }
    for (const std::string& id : theirs) to_.unmark(context, id); // of a job that uploaded nothing
  }
  for (const std::string& id : ours) {
    if (names.run_ids.insert(id).second) to_.mark(context, id);
  }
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
    if (there->sequence > own.sequence && is_in(there->lineage, own)) return; // it was saved again
    overwrite = to_.make_way(context, *there, source->lineage);
  }
  CopyResult unused;
  copy_step(context, from_.path_of(step), to_.path_of(step),
            {.overwrite = overwrite, .verify = verify_}, unused);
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
