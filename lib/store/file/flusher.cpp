#include "store/file/flusher.hpp"

#include "aio/threads.hpp"

#include <algorithm>
#include <utility>

namespace dscheckpoint::store {

Flusher::Flusher(std::uint64_t interval_bytes)
    : interval_bytes_(interval_bytes), thread_(aio::start_thread([this] { run(); })) {}

Flusher::~Flusher() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Flusher::calibrate(Client& file) {
  std::unique_lock lock(mutex_);
  if (std::exchange(calibrated_, true)) return;
  lock.unlock();
  const Clock::time_point began = Clock::now();
  file.sync_early();
  lock.lock();
  round_trip_ = Clock::now() - began;
}

void Flusher::note_written(Client& file, std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  if ((unsynced_bytes_[&file] += bytes) >= interval_bytes_) changed_.notify_all();
}

void Flusher::forget(Client& file) {
  std::unique_lock lock(mutex_);
  unsynced_bytes_.erase(&file);
  changed_.wait(lock, [&] { return syncing_ != &file; });
}

bool Flusher::busy() const {
  const std::lock_guard lock(mutex_);
  // A sync that takes about a round trip has nothing to flush.
  return syncing_ != nullptr && std::max(Clock::now() - sync_began_, latest_) > 3 * round_trip_;
}

void Flusher::run() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    const auto due = std::ranges::find_if(
        unsynced_bytes_, [&](const auto& file) { return file.second >= interval_bytes_; });
    if (due == unsynced_bytes_.end()) {
      changed_.wait(lock);
      continue;
    }
    Client* const file = syncing_ = due->first;
    due->second = 0;
    const Clock::time_point began = sync_began_ = Clock::now();
    lock.unlock();
    file->sync_early();
    lock.lock();
    syncing_ = nullptr;
    changed_.notify_all();
    latest_ = Clock::now() - began;
    round_trip_ = std::min(round_trip_, latest_);
    // Where a sync is costly in itself, as on a spinning disk, that cost is kept to a twentieth.
    changed_.wait_until(lock, began + 20 * round_trip_, [&] { return stopping_; });
  }
}

} // namespace dscheckpoint::store
