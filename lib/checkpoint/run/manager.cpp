#include "dscheckpoint/manager.hpp"

#include "aio/location.hpp"
#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "checkpoint/distributed/group_save.hpp"
#include "checkpoint/run/group_restore.hpp"
#include "checkpoint/run/run_writer.hpp"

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

SaveResult save_step(const Contents& contents, const aio::Path& path, const SaveOptions& options,
                     const checkpoint::Duties& duties) {
  aio::Context context(options.io);
  return context.with_statistics(
      [&] { return checkpoint::write(context, contents, path, options, duties); });
}

} // namespace

struct Manager::State : checkpoint::RunWriter {
  using RunWriter::RunWriter;
};

Manager::Manager(const std::filesystem::path& root, const ManagerOptions& options)
    : state_(std::make_shared<State>(aio::locate(root), checked_options(options))),
      queue_(checkpoint::SaveQueue::make(options.background)) {}

SaveResult Manager::save(std::uint64_t step, const Contents& contents,
                         std::optional<double> metric) {
  const SaveOptions& options = state_->options().save;
  queue_->check_process();
  if (checkpoint::has_group(options)) {
    return checkpoint::GroupSave(path_of(step), options, state_->begin_save(step, metric))
        .run(contents, queue_.get());
  }
  queue_->wait();
  return save_step(contents, path_of(step), options, state_->begin_save(step, metric));
}

PendingSave Manager::save_async(std::uint64_t step, Contents contents, std::optional<double> metric,
                                const Deferred& deferred) {
  const ManagerOptions& options = state_->options();
  queue_->check_process();
  checkpoint::Duties duties = state_->begin_save(step, metric);
  if (checkpoint::has_group(options.save)) {
    return std::make_shared<checkpoint::GroupSave>(path_of(step), options.save, std::move(duties))
        ->start(*queue_, std::move(contents), deferred);
  }
  const auto write = [path = path_of(step), settings = options.save,
                      duties](const Contents& captured) {
    return save_step(captured, path, settings, duties);
  };
  return queue_->add(
      std::move(contents), deferred,
      {write, options.save.io.threads, [rereads = options.incremental] { return rereads; }});
}

std::optional<std::uint64_t>
Manager::restore_latest(const std::function<void(std::uint64_t step, const Reader&)>& load) {
  const ManagerOptions& options = state_->options();
  const aio::Path& root = state_->folder().root();
  const auto on_damage = [&](std::uint64_t step) { state_->note_damaged(step); };
  if (checkpoint::has_group(options.save)) {
    return checkpoint::restore_together(state_->folder(), options,
                                        {[&] { queue_->wait(); }, load, on_damage});
  }
  queue_->wait();
  aio::Context context(options.save.io);
  if (!aio::status_if_present(context, root, aio::Links::keep)) return std::nullopt;
  checkpoint::Candidates candidates(context, root, options.on_warning);
  const auto use = [&](const StepInfo& info) {
    load(info.step, Reader(info.path, options.save.io));
  };
  const std::optional<StepInfo> found = checkpoint::use_latest(candidates, use, on_damage);
  return found ? std::optional(found->step) : std::nullopt;
}

std::filesystem::path Manager::path_of(std::uint64_t step) const {
  return state_->folder().path_of(step);
}

void Manager::check() { queue_->check(); }

void Manager::wait() { queue_->wait(); }

} // namespace dscheckpoint
