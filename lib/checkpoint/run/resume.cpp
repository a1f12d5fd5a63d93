#include "checkpoint/run/resume.hpp"

#include "base/failure.hpp"
#include "checkpoint/read/tensor_set.hpp"
#include "store/manifest.hpp"

#include <algorithm>

namespace dscheckpoint {
namespace checkpoint {

bool is_damage(const Error& error) {
  return error.kind() == ErrorKind::damaged || error.kind() == ErrorKind::incomplete;
}

void Candidates::list() {
  const bool has_mirror = !mirror_.root().empty();
  const bool is_new =
      has_mirror && store::open(context_, folder_.root())->presence() == store::Presence::absent;
  steps_ = is_new ? std::vector<Step>() : folder_.list(context_);
  faults_.clear();
  unreadable_.reset();
  if (!has_mirror || mirror_failure_) return;
  try {
    add_mirrored();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupted) throw;
    mirror_failure_ = error.fault();
    mirror_failure_->cause = text("the mirror cannot be read: {}", error.fault().cause);
    if (steps_.empty()) return;
    warn_(text("resuming without the mirror, which may have a later step: {}", error.what()));
  }
}

void Candidates::add_mirrored() {
  if (store::open(context_, mirror_.root())->presence() == store::Presence::absent) return;
  std::vector<Step> mirrored = mirror_.list(context_);
  if (std::ranges::any_of(steps_, &Step::of_this_run)) {
    const std::set<std::string> ours = folder_.read_names(context_).run_ids;
    const auto is_foreign = [&](const Step& step) {
      return step.has_manifest() && !ours.contains(step.run_id);
    };
    if (std::erase_if(mirrored, is_foreign) > 0) {
      warn_(
          text("passing over the steps of another run in the mirror {}", to_utf8(mirror_.root())));
    }
  }
  for (Step& step : mirrored) step.in_mirror = true;
  // Of the two copies of a save, the local one comes last, and so is tried first.
  steps_.insert(steps_.begin(), mirrored.begin(), mirrored.end());
  std::ranges::stable_sort(steps_, saved_before);
  for (const Step& step : steps_) {
    if (step.of_this_run) highest_sequence_ = std::max(highest_sequence_, step.sequence);
  }
}

const Step* Candidates::next() {
  if (!std::exchange(listed_, true)) list();
  std::optional<std::uint64_t> latest;
  for (const Step& step : steps_) {
    if (step.status == StepStatus::complete) latest = step.step;
  }
  // Passing over what merely cannot be read now, or by this release, would lose progress.
  for (const Step& step : steps_) {
    if (step.status == StepStatus::unreadable && step.step > latest)
      throw Error(step.fault.value());
  }
  for (; !steps_.empty(); steps_.pop_back()) {
    const Step& step = steps_.back();
    const auto earlier = passed_over_.find({step.path, step.version});
    if (earlier != passed_over_.end()) {
      pass_over(step, earlier->second);
    } else if (step.status == StepStatus::complete) {
      if (unreadable_ && unreadable_->step > step.step) break;
      return &step;
    } else if (step.fault ||
               step.step > latest) { // else it may be an old one that is being deleted
      pass_over(step, step.fault);
    }
  }
  if (unreadable_) throw Error(unreadable_->fault.value());
  if (mirror_failure_) { // to start afresh might lose all progress
    faults_.insert(faults_.begin(), *mirror_failure_);
    throw Error(std::move(faults_));
  }
  if (faults_.empty()) return nullptr;
  faults_.insert(
      faults_.begin(),
      {.kind = ErrorKind::damaged,
       .cause = text("every checkpoint of this run is damaged ({} in all)", faults_.size()),
       .operation = "resume",
       .path = to_utf8(folder_.root()),
       .advice = "Bring back a good copy, or move these away to start afresh"});
  throw Error(std::move(faults_));
}

void Candidates::pass_over(const Step& step, const std::optional<Fault>& fault) {
  if (step.status == StepStatus::unreadable && (!unreadable_ || unreadable_->step < step.step)) {
    unreadable_ = step;
  }
  if (fault) faults_.push_back(*fault);
  if (!passed_over_.try_emplace({step.path, step.version}, fault).second) return;
  warn_(text("passing over step {}: {}", step.step,
             fault ? fault->describe() : text("{} was not committed", to_utf8(step.path))));
}

void Candidates::accept() {
  const Step& chosen = steps_.back();
  const Step& highest = *std::ranges::max_element(steps_, {}, &Step::step);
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
      (step.in_mirror ? mirror_ : folder_).describe(context_, {}, step.step);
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
  pass_over(step, error.fault());
  return kind == ErrorKind::damaged;
}

Reader open_step(const aio::Path& path, const IoOptions& options) {
  aio::Context context(options);
  // A step that has lost its manifest must not be opened as a folder of another program's files.
  const auto open = [&](aio::Context& own) {
    return stored_tensors(own, store::open_stored(own, store::locate(own, path)));
  };
  return amending([&] { return make_reader(options, open); },
                  [&](Fault& fault) {
                    const store::Presence presence = store::open(context, path)->presence();
                    if (presence == store::Presence::absent ||
                        presence == store::Presence::dangling) {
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
  checkpoint::Candidates candidates(context, store::locate(context, root), warn);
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
