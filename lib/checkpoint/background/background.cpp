#include "aio/location.hpp"
#include "checkpoint/distributed/group_save.hpp"
#include "checkpoint/write/writer.hpp"

namespace dscheckpoint {

BackgroundSaver::BackgroundSaver(const BackgroundOptions& options)
    : queue_(checkpoint::SaveQueue::make(options)) {}

PendingSave BackgroundSaver::save(Contents contents, const std::filesystem::path& path,
                                  const SaveOptions& options, const Deferred& deferred) {
  if (checkpoint::has_group(options)) {
    return std::make_shared<checkpoint::GroupSave>(path, options)
        ->start(*queue_, std::move(contents), deferred);
  }
  const aio::Path fixed_path = aio::locate(path);
  SaveOptions fixed = options;
  if (!fixed.base.empty()) fixed.base = aio::locate(fixed.base);
  static_cast<void>(aio::Context(options.io)); // refuses bad options at once
  checkpoint::check_options(options);
  const auto write = [fixed_path, fixed](const Contents& captured) {
    return dscheckpoint::save(captured, fixed_path, fixed);
  };
  return queue_->add(
      std::move(contents), deferred,
      {write, options.io.threads, [rereads = !options.base.empty()] { return rereads; }});
}

void BackgroundSaver::check() { queue_->check(); }

void BackgroundSaver::wait() { queue_->wait(); }

} // namespace dscheckpoint
