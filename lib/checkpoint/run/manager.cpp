#include "dscheckpoint/manager.hpp"

#include "base/failure.hpp"
#include "checkpoint/background/background.hpp"
#include "checkpoint/group/exchange.hpp"
#include "checkpoint/run/restore.hpp"
#include "checkpoint/run/run.hpp"

namespace dscheckpoint {

struct Manager::State : checkpoint::Run {
  using Run::Run;

  const checkpoint::Venue farewell =
      checkpoint::CallId(options().save.group.get(), folder().root(), checkpoint::Topic::farewell)
          .venue();

  [[nodiscard]] checkpoint::CallId next_call(bool with_group = true) const {
    checkpoint::CallId call(with_group ? options().save.group.get() : nullptr, folder().root());
    call.farewell = farewell;
    return call;
  }

  // A Manager without a mirror does not make such a call.
  [[nodiscard]] checkpoint::CallId next_mirror_call(bool with_group = true) const {
    checkpoint::CallId call = next_call(with_group);
    call.absence_advice = "Every rank's Manager must have the mirror, and must make this call";
    return call;
  }

  checkpoint::Duties duties_of(std::uint64_t step, std::optional<double> metric) {
    checkpoint::Duties duties = begin_save(step, metric);
    duties.farewell = farewell;
    return duties;
  }

  std::optional<std::uint64_t> restore(checkpoint::SaveQueue& queue,
                                       const checkpoint::StepChoice& wanted, const Load& load) {
    return checkpoint::restore(folder(), options(), wanted,
                               {.next_call = [&] { return next_call(); },
                                .prepare = [&] { queue.wait(); },
                                .load = load,
                                .on_damage = std::bind_front(&State::note_damaged, this),
                                .on_resumed = std::bind_front(&State::note_resumed, this)});
  }

  [[noreturn]] void lacks(std::string_view what) const {
    throw Error(Fault{.kind = ErrorKind::incomplete,
                      .cause = text("the run has no {}", what),
                      .operation = "resume",
                      .path = to_utf8(folder().root()),
                      .advice = "Run `dscheckpoint list` to see its steps"});
  }
};

Manager::Manager(const std::filesystem::path& root, const ManagerOptions& options)
    : state_(std::make_shared<State>(checkpoint::RunFolder(store::locate(root)),
                                     checkpoint::checked_options(root, options))),
      queue_(checkpoint::SaveQueue::make(options.background)) {}

SaveResult Manager::save(std::uint64_t step, const Contents& contents,
                         std::optional<double> metric) {
  return checkpoint::save_after_queue(*queue_, path_of(step), state_->options().save, contents,
                                      [&] { return state_->duties_of(step, metric); });
}

PendingSave Manager::save_async(std::uint64_t step, Contents contents, std::optional<double> metric,
                                const Deferred& deferred) {
  return checkpoint::save_in_background(*queue_, path_of(step), state_->options().save,
                                        std::move(contents), deferred,
                                        [&] { return state_->duties_of(step, metric); });
}

std::optional<std::uint64_t> Manager::restore_latest(const Load& load) {
  return state_->restore(*queue_, {}, load);
}

void Manager::restore(std::uint64_t step, const Load& load, bool is_partial) {
  if (!state_->restore(*queue_, {.step = step, .takes_pruned = is_partial}, load))
    state_->lacks(text("step {}", step));
}

std::uint64_t Manager::restore_best(const Load& load, bool is_partial) {
  const bool higher_is_better = state_->options().retention.higher_is_better;
  const auto step = state_->restore(
      *queue_, {.best = true, .higher_is_better = higher_is_better, .takes_pruned = is_partial},
      load);
  if (!step) state_->lacks("step with a metric");
  return *step;
}

std::filesystem::path Manager::path_of(std::uint64_t step) const {
  return state_->folder().path_of(step);
}

void Manager::check() { queue_->check(); }

void Manager::wait() { queue_->wait(); }

std::optional<std::uint64_t> Manager::mirrored_step() {
  queue_->check_process();
  state_->tell_of_mirror();
  return state_->uploader() != nullptr ? state_->uploader()->latest() : std::nullopt;
}

void Manager::wait_for_mirror(bool with_group) {
  const ManagerOptions& options = state_->options();
  if (options.mirror.empty()) return wait();
  queue_->check_process();
  aio::Context context(options.save.io);
  const checkpoint::CallId call = state_->next_mirror_call(with_group);
  bool has_waited = false;
  const auto wait_here = [&] {
    has_waited = true;
    queue_->retire(true);
    // In the call, the other ranks go on helping until rank 0 has answered.
    if (call.rank == 0) state_->wait_for_mirror();
  };
  try {
    const auto coordinator = checkpoint::make_coordinator(context, call, "mirror");
    coordinator->attend([&] {
      wait_here();
      checkpoint::exchange(*coordinator, call);
    });
  } catch (const Error&) {
    if (!has_waited) wait_here(); // another rank's failure must not keep a step from the mirror
    throw;
  }
  if (state_->team() != nullptr) state_->team()->stop();
  queue_->throw_unnoticed();
}

void Manager::claim_mirror() {
  const ManagerOptions& options = state_->options();
  if (options.mirror.empty()) return;
  queue_->check_process();
  aio::Context context(options.save.io);
  const checkpoint::CallId call = state_->next_mirror_call();
  const auto coordinator = checkpoint::make_coordinator(context, call, "mirror");
  coordinator->attend([&] {
    if (call.rank == 0) state_->claim(context, {call.job_id});
    checkpoint::exchange(*coordinator, call);
  });
  for (const std::string& warning : context.statistics().warnings) options.on_warning(warning);
}

void Manager::withdraw(const Fault& why) {
  using checkpoint::CallId;
  queue_->check_process();
  const SaveOptions& options = state_->options().save;
  const CallId any(options.group.get(), {}, checkpoint::Topic::exchange, CallId::Turn::peek);
  if (any.is_alone()) return;
  queue_->retire(true);
  Fault fault = why;
  fault.cause = text("it has left the run: {}", why.cause);
  checkpoint::withdraw(any.at(state_->farewell), std::make_exception_ptr(Error(fault)),
                       {.os = options.io.os});
}

void Manager::stop_mirror() {
  queue_->check_process();
  state_->stop_mirror();
}

} // namespace dscheckpoint
