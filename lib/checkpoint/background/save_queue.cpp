#include "checkpoint/background/save_queue.hpp"

#include "aio/system.hpp"
#include "aio/threads.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/write/manifest_builder.hpp"

#include <algorithm>
#include <bit>
#include <cstdio>

namespace dscheckpoint::checkpoint {
namespace {

constexpr std::chrono::milliseconds wait_interval(50);
constexpr std::size_t most_unfinished = 2; // one being written, and one captured behind it

void check_same_process(std::uint64_t process) {
  if (process != aio::process_id()) {
    refuse("background saves belong to the process that began them, not to a forked child");
  }
}

bool is_ready(const QueuedSave& save, std::chrono::milliseconds longest = {}) {
  return save.result.wait_for(longest) == std::future_status::ready;
}

// Fails the save, and returns only when the snapshot no longer uses the caller's memory.
void abandon(Snapshot& snapshot, const std::exception_ptr& why) {
  snapshot.reject(why);
  while (!snapshot.wait_captured(wait_interval)) {}
}

} // namespace

void QueuedSave::check_process() const { check_same_process(process); }

void QueuedSave::wait_captured() const {
  check_process();
  while (!snapshot->wait_captured(wait_interval)) {
    if (on_wait) on_wait();
  }
}

void QueuedSave::fence() const {
  check_process();
  try {
    wait_captured();
  } catch (...) {
    abandon(*snapshot, std::make_exception_ptr(Error(
                           ErrorKind::interrupted, "the save was interrupted during its capture")));
    throw;
  }
  snapshot->approve();
}

void QueuedSave::wait_done() const {
  fence();
  while (!is_ready(*this, wait_interval)) {
    if (on_wait) on_wait();
  }
}

std::shared_ptr<SaveQueue> SaveQueue::make(const BackgroundOptions& options) {
  return {new SaveQueue(options), [](SaveQueue* queue) {
            if (queue->process_ == aio::process_id()) delete queue;
          }};
}

SaveQueue::SaveQueue(const BackgroundOptions& options)
    : process_(aio::process_id()), on_wait_(options.on_wait) {
  const std::uint64_t cap =
      options.staging_bytes != 0 ? options.staging_bytes : aio::usable_memory_bytes() / 4;
  if (cap < limits::page_bytes)
    refuse("the staging memory must be at least 4096 bytes, not {}", cap);
  // A power of two, so that a buffer is a whole number of huge pages or less than one.
  buffer_bytes_ = std::bit_floor(
      std::clamp<std::uint64_t>(cap / 16, limits::page_bytes, std::size_t{64} << 20));
  most_buffers_ = cap / buffer_bytes_;
}

SaveQueue::~SaveQueue() {
  for (Entry& entry : unfinished_) {
    while (!entry.save->snapshot->wait_captured(wait_interval)) {}
    entry.save->snapshot->approve();
    entry.thread.join();
    entry.save->snapshot->take_buffers(); // a surviving PendingSave must not keep the buffers
    unchecked_.push_back(entry.save);
  }
  unfinished_.clear();
  while (!unchecked_.empty()) {
    try {
      check();
    } catch (const std::exception& error) {
      static_cast<void>(
          std::fprintf(stderr, "dscheckpoint: a background save failed: %s\n", error.what()));
    }
  }
}

void SaveQueue::check_process() const { check_same_process(process_); }

void SaveQueue::retire_oldest() {
  const std::shared_ptr<QueuedSave> oldest = unfinished_.front().save;
  oldest->wait_done();
  // `on_wait` may have retired this save during the wait.
  if (unfinished_.empty() || unfinished_.front().save != oldest) return;
  Entry& entry = unfinished_.front();
  entry.thread.join();
  for (aio::Buffer& buffer : entry.save->snapshot->take_buffers()) {
    idle_buffers_.push_back(std::move(buffer));
  }
  unchecked_.push_back(std::move(entry.save));
  unfinished_.pop_front();
}

void SaveQueue::retire(bool all) {
  check_process();
  while (!unfinished_.empty() && (all || is_ready(*unfinished_.front().save))) retire_oldest();
}

void SaveQueue::check() {
  retire(false);
  throw_unnoticed();
}

void SaveQueue::throw_unnoticed() {
  std::vector<Fault> faults;
  for (; !unchecked_.empty(); unchecked_.pop_front()) {
    if (unchecked_.front()->noticed.exchange(true)) continue;
    try {
      static_cast<void>(unchecked_.front()->result.get());
    } catch (const Error& error) {
      faults.insert(faults.end(), error.faults().begin(), error.faults().end());
    } catch (const std::exception& error) {
      faults.push_back({.kind = ErrorKind::io, .cause = error.what()});
    } catch (...) {
      faults.push_back({.kind = ErrorKind::io, .cause = "an unknown exception"});
    }
  }
  if (faults.empty()) return;
  faults.front().cause = "an earlier background save failed: " + faults.front().cause;
  throw Error(std::move(faults));
}

void SaveQueue::wait() {
  retire(true);
  throw_unnoticed();
}

std::vector<aio::Buffer> SaveQueue::take_buffers(std::size_t count, bool checking) {
  const auto in_use = [&] {
    std::size_t total = 0;
    for (const Entry& entry : unfinished_) total += entry.buffer_count;
    return total;
  };
  while (unfinished_.size() >= most_unfinished || in_use() + count > most_buffers_) retire_oldest();
  checking ? check() : retire(false);
  while (idle_buffers_.size() < count) idle_buffers_.emplace_back(buffer_bytes_);
  const auto first = idle_buffers_.end() - static_cast<std::ptrdiff_t>(count);
  std::vector<aio::Buffer> taken(std::make_move_iterator(first),
                                 std::make_move_iterator(idle_buffers_.end()));
  idle_buffers_.erase(first, idle_buffers_.end());
  return taken;
}

void SaveQueue::start(Contents contents, SaveTask task, std::size_t buffer_count,
                      const std::shared_ptr<QueuedSave>& save) {
  std::shared_future<SaveResult> previous;
  if (!unfinished_.empty()) previous = unfinished_.back().save->result;
  std::promise<SaveResult> promise;
  save->result = promise.get_future().share();
  auto run = [contents = std::move(contents), task = std::move(task), snapshot = save->snapshot,
              previous, promise = std::move(promise)]() mutable {
    snapshot->copy_deferred(task.threads);
    if (previous.valid()) previous.wait();
    try {
      promise.set_value(task.write(contents));
    } catch (...) {
      promise.set_exception(std::current_exception());
    }
    snapshot->stop_reading();
  };
  unfinished_.push_back({save, buffer_count, aio::start_thread(std::move(run))});
}

PendingSave SaveQueue::add(Contents contents, const Deferred& deferred, SaveTask task) {
  check_process();
  std::vector<std::shared_ptr<QueuedSave>> earlier;
  for (const Entry& entry : unfinished_) earlier.push_back(entry.save);
  for (const std::shared_ptr<QueuedSave>& save : earlier) save->fence();
  if (!task.in_group) {
    check();
    static_cast<void>(
        ManifestBuilder(contents)); // throws for bad contents now, on the caller's thread
  }

  const auto save = std::make_shared<QueuedSave>();
  save->process = process_;
  save->on_wait = on_wait_;
  save->snapshot = Snapshot::take_over(contents, deferred);
  Snapshot& snapshot = *save->snapshot;
  const std::size_t count =
      std::min<std::uint64_t>(divide_up(snapshot.size_bytes(), buffer_bytes_), most_buffers_);
  snapshot.adopt(take_buffers(count, !task.in_group), task.rereads);
  snapshot.copy_eager(task.threads);
  start(std::move(contents), std::move(task), count, save);
  if (snapshot.has_deferred() && !snapshot.holds_up_caller()) return PendingSave(save);
  try {
    save->fence();
  } catch (...) {
    save->noticed = true; // this exception reports the failure, so do not throw it again
    throw;
  }
  return PendingSave(save);
}

} // namespace dscheckpoint::checkpoint

namespace dscheckpoint {

bool PendingSave::captured() const {
  save_->check_process();
  return save_->snapshot->wait_captured({});
}

void PendingSave::fence() const { save_->fence(); }

void PendingSave::cancel(std::string cause) const {
  save_->check_process();
  checkpoint::abandon(*save_->snapshot,
                      std::make_exception_ptr(Error(ErrorKind::usage, std::move(cause))));
}

bool PendingSave::done() const {
  save_->check_process();
  return checkpoint::is_ready(*save_);
}

SaveResult PendingSave::watch() const {
  save_->check_process();
  return save_->result.get();
}

SaveResult PendingSave::wait() const {
  save_->wait_done();
  save_->noticed = true;
  return save_->result.get();
}

} // namespace dscheckpoint
