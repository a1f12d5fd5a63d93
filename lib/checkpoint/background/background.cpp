#include "checkpoint/background/background.hpp"

#include "store/registry.hpp"

namespace dscheckpoint {
namespace checkpoint {

SaveResult save_after_queue(SaveQueue& queue, const aio::Path& path, const SaveOptions& options,
                            const Contents& contents, const PlanDuties& plan) {
  queue.check_process();
  Save save(path, options);
  save.prepare([&] {
    save.is_alone() ? queue.wait() : queue.retire(true);
    save.set_duties(plan());
  });
  SaveResult result = save.run(contents);
  if (!save.is_alone()) queue.throw_unnoticed();
  return result;
}

PendingSave save_in_background(SaveQueue& queue, const aio::Path& path, const SaveOptions& options,
                               Contents contents, const Deferred& deferred,
                               const PlanDuties& plan) {
  queue.check_process();
  const auto save = std::make_shared<Save>(store::locate(path), options);
  std::optional<PendingSave> pending;
  save->prepare([&] {
    if (plan) save->set_duties(plan());
    // Divide before capturing, so that the parts that other ranks write are not copied.
    save->divide(contents);
    // `rereads` holds a raw pointer, so that a PendingSave does not keep the Save alive through its
    // snapshot. That is safe because only the writer, which owns the Save, calls it.
    pending = queue.add(std::move(contents), deferred,
                        {.write = [save](const Contents& all) { return save->write(all); },
                         .threads = options.io.threads,
                         .rereads = [asked = save.get()] { return asked->has_base(); },
                         .in_group = !save->is_alone()});
  });
  try {
    if (!save->is_alone()) queue.throw_unnoticed();
  } catch (...) {
    pending.value().fence(); // the caller gets no PendingSave with which to fence
    throw;
  }
  return pending.value();
}

} // namespace checkpoint

BackgroundSaver::BackgroundSaver(const BackgroundOptions& options)
    : queue_(checkpoint::SaveQueue::make(options)) {}

PendingSave BackgroundSaver::save(Contents contents, const std::filesystem::path& path,
                                  const SaveOptions& options, const Deferred& deferred) {
  return checkpoint::save_in_background(*queue_, path, options, std::move(contents), deferred);
}

void BackgroundSaver::check() { queue_->check(); }

void BackgroundSaver::wait() { queue_->wait(); }

} // namespace dscheckpoint
