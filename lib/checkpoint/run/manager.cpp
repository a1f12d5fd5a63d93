#include "dscheckpoint/manager.hpp"

#include "base/failure.hpp"
#include "checkpoint/background/background.hpp"
#include "checkpoint/run/restore.hpp"
#include "checkpoint/run/run_writer.hpp"
#include "store/manifest.hpp"

#include <cstdio>

namespace dscheckpoint {
namespace {

void print_warning(const std::string& message) {
  static_cast<void>(std::fprintf(stderr, "dscheckpoint: %s\n", printable(message).c_str()));
}

ManagerOptions checked_options(ManagerOptions options) {
  static_cast<void>(aio::Context(options.save.io)); // refuses bad options at once
  checkpoint::check_options(options.save);
  const Retention& rules = options.retention;
  if (rules.keep_last == 0 && (rules.keep_every != 0 || rules.keep_best != 0)) {
    refuse("keep_every and keep_best need keep_last, as without it every checkpoint is kept");
  }
  options.save.overwrite = false;
  options.save.base.clear();
  if (!options.on_warning) options.on_warning = print_warning;
  return options;
}

} // namespace

struct Manager::State : checkpoint::RunWriter {
  using RunWriter::RunWriter;
};

Manager::Manager(const std::filesystem::path& root, const ManagerOptions& options)
    : state_(std::make_shared<State>(store::locate(root), checked_options(options))),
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
  return checkpoint::restore(
      state_->folder(), state_->options(),
      {.prepare = [&] { queue_->wait(); },
       .load = load,
       .on_damage = [&](std::uint64_t step) { state_->note_damaged(step); }});
}

std::filesystem::path Manager::path_of(std::uint64_t step) const {
  return state_->folder().path_of(step);
}

void Manager::check() { queue_->check(); }

void Manager::wait() { queue_->wait(); }

} // namespace dscheckpoint
