#include "checkpoint/read/prefetcher.hpp"

#include "aio/threads.hpp"
#include "base/failure.hpp"

namespace dscheckpoint::checkpoint {

Prefetcher::Prefetcher(aio::Context& context, std::vector<std::uint64_t> sizes_bytes,
                       std::uint64_t most_batch_bytes)
    : context_(context), sizes_bytes_(std::move(sizes_bytes)), most_batch_bytes_(most_batch_bytes) {
}

Prefetcher::~Prefetcher() {
  // A forked child has none of the threads, and must neither wait for them nor destroy them.
  if (process_ != aio::process_id()) std::ignore = running_.release();
  if (!running_) return;
  for (const Running& each : *running_) each.group->stop();
  for (Running& each : *running_) {
    if (each.thread.joinable()) each.thread.join();
  }
}

// A second batch keeps the storage busy while the first one ends.
void Prefetcher::start_more(const Prepare& prepare) {
  constexpr std::size_t most_tensors = 4096;
  while (next_position_ < sizes_bytes_.size() &&
         (running_->empty() ||
          (running_->size() == 1 && running_->front().size_bytes <= 2 * most_batch_bytes_))) {
    Batch batch{next_position_, next_position_};
    std::uint64_t size_bytes = 0;
    do {
      size_bytes += sizes_bytes_[batch.end++];
    } while (batch.end < sizes_bytes_.size() && batch.end - batch.first < most_tensors &&
             size_bytes + sizes_bytes_[batch.end] <= next_batch_bytes_);
    prepare(batch);
    auto group = std::make_unique<aio::WorkerGroup>(context_, "load", 0);
    std::packaged_task<void()> task(
        [worker = group.get(), read = batch.read] { worker->join_for(read); });
    const std::size_t end = batch.end;
    Running& running = running_->emplace_back(
        Running{std::move(batch), size_bytes, std::move(group), task.get_future().share()});
    next_position_ = end;
    next_batch_bytes_ = std::min(2 * next_batch_bytes_, most_batch_bytes_);
    running.thread = aio::start_thread(std::move(task));
  }
}

std::optional<Prefetcher::Batch> Prefetcher::next(const Prepare& prepare) {
  if (process_ != aio::process_id()) {
    refuse("the stream belongs to the parent process; make a new one after a fork");
  }
  start_more(prepare);
  if (running_->empty()) return std::nullopt;
  Running& oldest = running_->front();
  while (oldest.outcome.wait_for(aio::report_interval) != std::future_status::ready) {
    context_.poll();
  }
  oldest.outcome.get();
  oldest.thread.join();
  Batch batch = std::move(oldest.batch);
  running_->pop_front();
  return batch;
}

} // namespace dscheckpoint::checkpoint
