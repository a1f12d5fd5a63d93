#include "checkpoint/run/resume.hpp"

#include "base/failure.hpp"
#include "checkpoint/read/tensor_set.hpp"
#include "checkpoint/repair/edits.hpp"
#include "checkpoint/run/retention.hpp"
#include "checkpoint/run/step_copy.hpp"

#include <algorithm>

namespace dscheckpoint {
namespace checkpoint {

constexpr std::string_view resuming_pruned = "resume from";

Fault pruned_fault(const aio::Path& path, const std::vector<std::string>& pruned) {
  std::string patterns;
  for (const std::string& each : pruned) patterns += (patterns.empty() ? "" : ", ") + quote(each);
  return {.kind = ErrorKind::incomplete,
          .cause = text("it has been pruned of {}", patterns),
          .operation = std::string(resuming_pruned),
          .path = to_utf8(path),
          .advice =
              "Resume from a whole step. What is left of this one can be loaded or converted"};
}

std::vector<Step> Candidates::list_place(const RunFolder& place) {
  std::vector<Step> steps = place.list(context_, use_index_);
  for (const Step& step : steps) {
    if (step.of_this_run) highest_sequence_ = std::max(highest_sequence_, step.sequence);
  }
  // A framework names the step that it wants by its folder, so it never means a renamed one.
  const auto wanted = place.naming().is_frameworks() ? std::nullopt : wanted_.step;
  std::erase_if(steps, [&](const Step& step) {
    return step.is_aside &&
           ((step.superseded && step.step != wanted) || !step.is_own_and_complete());
  });
  return steps;
}

void Candidates::list() {
  const bool has_mirror = !mirror_.root().empty();
  steps_ = has_mirror && !folder_.exists(context_) ? std::vector<Step>() : list_place(folder_);
  faults_.clear();
  unreadable_.reset();
  if (has_mirror && !mirror_failure_) {
    const std::vector<Step> mirrored = list_mirror();
    check_same_run(mirrored);
    // Of the two copies of a save, the local one comes last, and so is tried first.
    steps_.insert(steps_.begin(), mirrored.begin(), mirrored.end());
    std::ranges::stable_sort(steps_, saved_before);
  }
  if (!wanted_.is_latest()) keep_wanted();
}

std::vector<Step> Candidates::list_mirror() {
  const store::Place& root = mirror_.root();
  try {
    if (mirror_.exists(context_)) {
      std::vector<Step> mirrored = list_place(mirror_);
      for (Step& step : mirrored) step.in_mirror = true;
      mirrors_marks_ = mirror_.marks(context_, mirror_.read_names(context_));
      return mirrored;
    }
    if (steps_.empty() && root.is_local() && !RunFolder(root.parent_path()).exists(context_)) {
      warn_(text("there is no step in {}, and the parent folder of the mirror {} is missing. If "
                 "that is a volume that is not mounted, stop now and mount it",
                 to_utf8(folder_.root()), to_utf8(root)));
    }
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupted) throw;
    mirror_failure_ = error.fault();
    mirror_failure_->cause = text("the mirror cannot be read: {}", error.fault().cause);
    if (steps_.empty()) return {};
    warn_(text("resuming without the mirror, which may have a later step: {}", error.what()));
  }
  return {};
}

void Candidates::check_same_run(const std::vector<Step>& mirrored) const {
  const auto is_own = std::mem_fn(&Step::of_this_run);
  if (std::ranges::none_of(steps_, is_own) || std::ranges::none_of(mirrored, is_own)) return;
  const std::set<std::string> ours = folder_.read_names(context_).run_ids;
  if (!mirrors_marks_.empty() &&
      std::ranges::find_first_of(mirrors_marks_, ours) == mirrors_marks_.end()) {
    throw Error(another_run_in(mirror_.root()));
  }
  const Step* here = latest_own(steps_);
  const Step* there = latest_own(mirrored);
  if (wanted_.step || here == nullptr || there == nullptr || !have_forked(*here, *there)) return;
  throw Error(Fault{
      .kind = ErrorKind::exists,
      .cause = text("the run has forked: {} and {} come from two jobs that ran at the same time",
                    to_utf8(here->path), to_utf8(there->path)),
      .operation = "resume",
      .advice = "To go on with the first, resume that step by name. To go on with the second, move "
                "the run's folder away"});
}

// Drops all candidates but the copies of the one save that `wanted_` asks for. Each superseded copy
// gets a resume mark before it is read.
void Candidates::keep_wanted() {
  std::vector<const Step*> matches;
  const Step* latest = latest_own(steps_);
  for (const Step& step : steps_) {
    if (wanted_.best ? latest != nullptr && is_in(latest->lineage, step)
                     : step.step == wanted_.step) {
      matches.push_back(&step);
    }
  }
  if (wanted_.best) {
    matches = by_metric(std::move(matches), wanted_.higher_is_better);
  } else {
    std::ranges::stable_sort(matches, {}, [&](const Step* step) {
      return std::tuple(!step->has_manifest() && !step->plain,
                        step->in_mirror != wanted_.from_mirror, step->is_aside,
                        step->is_aside ? ~step->sequence : 0);
    });
  }
  if (matches.empty()) return steps_.clear();
  const Step wanted = *matches.front();
  std::erase_if(steps_, [&](const Step& step) {
    return !is_same_save(step, wanted) &&
           !(step.step == wanted.step && !step.has_manifest() && !step.plain);
  });
  for (const Step& step : steps_) {
    if (step.superseded && !wanted_.only_reads)
      (step.in_mirror ? mirror_ : folder_).mark_resumed(context_, step.name, warn_);
  }
}

// Replaces a hint from the index by the examined step. Returns false if the index was out of date.
bool Candidates::confirm_hint(Step& step) {
  const RunFolder& place = step.in_mirror ? mirror_ : folder_;
  std::optional<Step> now = place.describe(context_, place.read_names(context_), step.step);
  if (!now || now->status != StepStatus::complete || !is_same_save(*now, step)) return false;
  now->in_mirror = step.in_mirror;
  step = std::move(*now);
  return true;
}

const Step* Candidates::next() {
  if (!std::exchange(listed_, true)) list();
  std::optional<std::uint64_t> latest;
  for (const Step& step : steps_) {
    if (step.status == StepStatus::complete) latest = step.step;
  }
  // An unreadable step may be sound, so resuming a lower one would lose progress.
  for (const Step& step : steps_) {
    if (step.status == StepStatus::unreadable && step.step > latest)
      throw Error(step.fault.value());
  }
  for (; !steps_.empty(); steps_.pop_back()) {
    prefer_ancestors();
    Step& step = steps_.back();
    if (step.is_hint && !confirm_hint(step)) {
      listed_ = use_index_ = false;
      return next();
    }
    const auto earlier = passed_over_.find({step.path, step.version});
    const bool is_tried = wanted_.tries_damaged && step.status == StepStatus::damaged &&
                          !step.in_mirror && (step.has_manifest() || step.plain);
    if (earlier != passed_over_.end()) {
      pass_over(step, earlier->second);
    } else if (!step.pruned.empty() && !wanted_.takes_pruned) {
      if (!wanted_.is_latest() && steps_.size() == 1)
        throw Error(pruned_fault(step.path, step.pruned));
      pass_over(step, pruned_fault(step.path, step.pruned));
    } else if (step.status == StepStatus::complete || is_tried) {
      if (unreadable_ && unreadable_->step > step.step) break;
      return &step;
    } else if (step.fault) {
      if (step.status == StepStatus::damaged && step.has_manifest()) {
        refuse_edited(context_, step.place());
      }
      pass_over(step, step.fault);
    } else if (step.status == StepStatus::abandoned && step.step > latest) {
      pass_over(step, std::nullopt); // a lower one may be an old step that is being deleted
    }
  }
  throw_unless_new();
  return nullptr;
}

// After a step has been passed over, its ancestors come before the steps that its launch had left
// behind, although those were saved later.
void Candidates::prefer_ancestors() {
  if (passed_lineage_.empty()) return;
  const Lineage lineage = std::exchange(passed_lineage_, {});
  const auto is_ancestor = [&](const Step& step) {
    return step.is_own_and_complete() && is_in(lineage, step);
  };
  if (std::ranges::none_of(steps_, is_ancestor)) return;
  std::stable_partition(steps_.begin(), steps_.end(), [&](const Step& step) {
    return step.status == StepStatus::complete && !is_ancestor(step);
  });
}

void Candidates::throw_unless_new() {
  if (unreadable_) throw Error(unreadable_->fault.value());
  if (mirror_failure_) { // to start afresh might lose all progress
    faults_.insert(faults_.begin(), *mirror_failure_);
  } else if (!faults_.empty() && wanted_.is_latest()) {
    const bool has_pruned = std::ranges::count(faults_, resuming_pruned, &Fault::operation) > 0;
    faults_.insert(faults_.begin(),
                   {.kind = ErrorKind::damaged,
                    .cause = text("every checkpoint of this run is damaged{} ({} in all)",
                                  has_pruned ? " or pruned" : "", faults_.size()),
                    .operation = "resume",
                    .path = to_utf8(folder_.root()),
                    .advice = "Bring back a good copy, or move these away to start afresh"});
  }
  if (!faults_.empty()) throw Error(std::move(faults_));
}

void Candidates::pass_over(const Step& step, const std::optional<Fault>& fault) {
  if (step.status == StepStatus::unreadable && (!unreadable_ || unreadable_->step < step.step)) {
    unreadable_ = step;
  }
  if (fault) faults_.push_back(*fault);
  if (step.of_this_run) passed_lineage_ = step.lineage;
  if (!passed_over_.try_emplace({step.path, step.version}, fault).second) return;
  if (!wanted_.is_latest() && steps_.empty()) return; // the caller's error will name the step
  warn_(text("passing over step {}: {}", step.step,
             fault ? fault->describe() : text("{} was not committed", to_utf8(step.path))));
}

std::optional<std::uint64_t> Candidates::mirrored_step() const {
  const auto found = std::find_if(steps_.rbegin(), steps_.rend(), [&](const Step& step) {
    return step.in_mirror && step.status == StepStatus::complete &&
           is_in(steps_.back().lineage, step);
  });
  return found == steps_.rend() ? std::nullopt : std::optional(found->step);
}

void Candidates::accept() {
  const Step& chosen = steps_.back();
  std::vector<const Step*> saved;
  for (const Step& step : steps_) {
    if (step.status != StepStatus::in_progress) saved.push_back(&step);
  }
  const Step& highest = **std::ranges::max_element(
      saved, {}, [](const Step* step) { return std::pair(step->step, !step->in_mirror); });
  if (highest.step == chosen.step) return;
  std::set<std::uint64_t> higher;
  for (const Step& step : steps_) {
    if (step.step > chosen.step) higher.insert(step.step);
  }
  const std::size_t count = higher.size();
  const std::string reason = highest.of_this_run || !chosen.of_this_run
                                 ? text("step {} was saved after it", chosen.step)
                                 : text("this run saved step {}, and not that one", chosen.step);
  warn_(
      text("passing over step {}{}: {}. To go on from it instead, load {}", highest.step,
           count > 1 ? text(" and {} above step {}", counted(count - 1, "other"), chosen.step) : "",
           reason, to_utf8(highest.path)));
}

bool Candidates::reject(const Error& error) {
  constexpr unsigned most_listings = 100;
  const ErrorKind kind = error.kind();
  if (!is_damage(error) && kind != ErrorKind::io) throw error;
  Step step = std::move(steps_.back());
  steps_.pop_back();
  const std::optional<Step> now =
      (step.in_mirror ? mirror_ : folder_).describe(context_, {}, step.step, step.name);
  if (!now || (now->version != step.version && now->status != StepStatus::unreadable)) {
    listed_ = false;
    if (++listing_count_ < most_listings) return false;
    throw Error(Fault{.kind = ErrorKind::incomplete,
                      .cause = "its steps are replaced faster than they can be read",
                      .operation = "resume",
                      .path = to_utf8(folder_.root()),
                      .advice = "Have the run keep more steps"});
  }
  if (!is_damage(error)) {
    if (std::ranges::count(steps_, step.step, &Step::step) == 0) throw error;
    step.status = StepStatus::unreadable; // its other copy may serve, but no earlier step
    step.fault = error.fault();
  }
  if (kind == ErrorKind::damaged && step.has_manifest()) refuse_edited(context_, step.place());
  pass_over(step, error.fault());
  return kind == ErrorKind::damaged;
}

Reader open_step(const aio::Path& path, const IoOptions& options) {
  aio::Context context(options);
  // A step that has lost its manifest must not be opened as a folder of another program's files.
  const auto open = [&](aio::Context& own) {
    return stored_tensors(own, store::open_stored(own, store::locate(own, path)));
  };
  return amending(
      [&] { return make_reader(options, open); },
      [&](Fault& fault) {
        const store::Presence presence = store::open(context, store::Place(path))->presence();
        if (presence == store::Presence::absent || presence == store::Presence::dangling) {
          fault.kind = ErrorKind::incomplete;
        }
      });
}

} // namespace checkpoint

std::optional<StepInfo> find_latest(const std::filesystem::path& root,
                                    const std::function<void(const StepInfo&)>& use,
                                    const std::function<void(const std::string&)>& warn,
                                    const IoOptions& options) {
  aio::Context context(options);
  checkpoint::Candidates candidates(
      context, checkpoint::RunFolder::detect(context, store::locate(context, root)), warn);
  while (const checkpoint::Step* step = candidates.next()) {
    try {
      use(*step);
    } catch (const Error& error) {
      candidates.reject(error);
      continue;
    }
    candidates.accept();
    return *step;
  }
  return std::nullopt;
}

} // namespace dscheckpoint
