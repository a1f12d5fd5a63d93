#include "checkpoint/run/resume.hpp"

#include "base/failure.hpp"
#include "store/manifest.hpp"

#include <algorithm>

namespace dscheckpoint {
namespace checkpoint {

bool is_damage(const Error& error) {
  return error.kind() == ErrorKind::damaged || error.kind() == ErrorKind::incomplete;
}

const Step* Candidates::next() {
  if (!std::exchange(listed_, true)) {
    steps_ = folder_.list(context_);
    faults_.clear();
    unreadable_.reset();
  }
  std::optional<std::uint64_t> latest;
  for (const Step& step : steps_) {
    if (step.status == StepStatus::complete) latest = step.step;
  }
  // Passing over what merely cannot be read now, or by this release, would lose progress.
  for (const Step& step : steps_) {
    if (step.status == StepStatus::unreadable && step.step >= latest)
      throw Error(step.fault.value());
  }
  for (; !steps_.empty(); steps_.pop_back()) {
    const Step& step = steps_.back();
    const auto earlier = passed_over_.find({step.step, step.version});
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
  if (!passed_over_.try_emplace({step.step, step.version}, fault).second) return;
  warn_(text("passing over step {}: {}", step.step,
             fault ? fault->describe() : text("{} was not committed", to_utf8(step.path))));
}

void Candidates::accept() {
  const Step& chosen = steps_.back();
  const Step& highest = *std::ranges::max_element(steps_, {}, &Step::step);
  if (highest.step == chosen.step) return;
  const auto count =
      std::ranges::count_if(steps_, [&](const Step& step) { return step.step > chosen.step; });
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
  const Step step = std::move(steps_.back());
  steps_.pop_back();
  const std::optional<Step> now = folder_.describe(context_, {}, step.step);
  if (!now || (now->version != step.version && now->status != StepStatus::unreadable)) {
    listed_ = false;
    if (++listing_count_ < most_listings) return false;
    throw Error(Fault{.kind = ErrorKind::incomplete,
                      .cause = "its steps are replaced faster than they can be read",
                      .operation = "resume",
                      .path = to_utf8(folder_.root()),
                      .advice = "Have the run keep more steps"});
  }
  if (!is_damage(error)) throw error;
  pass_over(step, error.fault());
  return kind == ErrorKind::damaged;
}

Reader open_step(const aio::Path& path, const IoOptions& options) {
  aio::Context context(options);
  return amending([&] { return Reader(path, options); },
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
