#include "checkpoint/run/mirror.hpp"

#include "base/text.hpp"
#include "checkpoint/run/step_copy.hpp"

namespace dscheckpoint::checkpoint {

Mirror::Mirror(const aio::Path& root, const ManagerOptions& options)
    : from_(root), to_(options.mirror), rules_(options.retention), verify_(options.save.verify),
      cache_(options.mirror) {
  if (options.mirror_keep_last != 0) rules_.keep_last = options.mirror_keep_last;
}

void Mirror::note_saved(std::uint64_t step) {
  const std::lock_guard lock(mutex_);
  has_saved_ = true;
  found_damaged_.erase(step);
}

void Mirror::note_damaged(std::uint64_t step) {
  const std::lock_guard lock(mutex_);
  found_damaged_.insert(step);
}

bool Mirror::is_damaged(std::uint64_t step) {
  const std::lock_guard lock(mutex_);
  return found_damaged_.contains(step);
}

void Mirror::upload(aio::Context& context, std::uint64_t step) {
  copy_marks(context, from_, to_, false,
             "To go on with that run, call restore_latest() before the first save. For a new one, "
             "choose another mirror");
  // A manifest that can be read and is another's protects its folder, as it does from a save.
  const std::optional<Step> there = to_.describe(context, {}, step);
  if (there && there->status == StepStatus::unreadable) throw Error(there->fault.value());
  CopyResult unused;
  copy_step(context, from_.path_of(step), to_.path_of(step),
            {.overwrite = there && !there->has_manifest(), .verify = verify_}, unused);
  if (has_saved_) store::tidying(context, [&] { rotate(context, step); });
}

void Mirror::rotate(aio::Context& context, std::uint64_t uploaded) {
  cache_.update(context, uploaded, {});
  const IsSound is_sound = [&](const Step& step) {
    return step.owned && step.status == StepStatus::complete && !is_damaged(step.step);
  };
  const std::vector<std::uint64_t> surplus = find_surplus(context, cache_, rules_, is_sound);
  if (surplus.empty()) return;
  const std::uint64_t latest = divide_steps(cache_, rules_, is_sound).kept.back();
  for (const std::uint64_t step : surplus) {
    // The run may have gone back only because its mirror could not be reached.
    if (step > latest) {
      if (!warned_of_.insert(step).second) continue;
      context.warn(text("step {} was saved before step {}, and is kept until the run has passed it",
                        step, latest));
      continue;
    }
    store::open(context, to_.path_of(step))->delete_checkpoint();
    cache_.forget(step);
  }
}

} // namespace dscheckpoint::checkpoint
