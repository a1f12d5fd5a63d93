#include "dscheckpoint/manager.hpp"

#include "base/failure.hpp"
#include "checkpoint/background/background.hpp"
#include "checkpoint/run/restore.hpp"
#include "checkpoint/run/run.hpp"
#include "store/manifest.hpp"

#include <cstdio>

namespace dscheckpoint {
namespace {

void print_warning(const std::string& message) {
  static_cast<void>(std::fprintf(stderr, "dscheckpoint: %s\n", printable(message).c_str()));
}

ManagerOptions checked_options(const aio::Path& root, ManagerOptions options) {
  static_cast<void>(aio::Context(options.save.io)); // refuses bad options at once
  checkpoint::check_options(options.save);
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

} // namespace

struct Manager::State : checkpoint::Run {
  using Run::Run;
};

Manager::Manager(const std::filesystem::path& root, const ManagerOptions& options)
    : state_(std::make_shared<State>(store::locate(root), checked_options(root, options))),
      queue_(checkpoint::SaveQueue::make(options.background)) {}

SaveResult Manager::save(std::uint64_t step, const Contents& contents,
                         std::optional<double> metric) {
  return checkpoint::save_after_queue(*queue_, path_of(step), state_->options().save, contents,
                                      [&] { return state_->begin_save(step, metric); });
}

PendingSave Manager::save_async(std::uint64_t step, Contents contents, std::optional<double> metric,
                                const Deferred& deferred) {
  return checkpoint::save_in_background(*queue_, path_of(step), state_->options().save,
                                        std::move(contents), deferred,
                                        [&] { return state_->begin_save(step, metric); });
}

std::optional<std::uint64_t>
Manager::restore_latest(const std::function<void(std::uint64_t step, const Reader&)>& load) {
  return checkpoint::restore(state_->folder(), state_->options(),
                             {.prepare = [&] { queue_->wait(); },
                              .load = load,
                              .on_damage = std::bind_front(&State::note_damaged, state_),
                              .on_resumed = std::bind_front(&State::note_resumed, state_)});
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
  const checkpoint::CallId call(with_group ? options.save.group.get() : nullptr,
                                state_->folder().root());
  const auto coordinator = checkpoint::make_coordinator(context, call, "mirror");
  coordinator->attend([&] {
    queue_->retire(true);
    if (state_->uploader() != nullptr) state_->wait_for_mirror();
    checkpoint::pass_barrier(*coordinator, call);
  });
  queue_->throw_unnoticed();
}

void Manager::stop_mirror() {
  queue_->check_process();
  if (state_->uploader() != nullptr) state_->uploader()->stop();
}

} // namespace dscheckpoint
