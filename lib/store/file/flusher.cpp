#include "store/file/flusher.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {

void Flusher::note_written(std::size_t shard, std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  if ((unsynced_bytes_[shard] += bytes) >= interval_bytes_) changed_.notify_one();
}

void Flusher::note_finished(std::size_t shard) {
  const std::lock_guard lock(mutex_);
  unsynced_bytes_.erase(shard);
}

void Flusher::note_writer_ended() {
  const std::lock_guard lock(mutex_);
  --writers_;
  changed_.notify_one();
}

bool Flusher::busy() const {
  const std::lock_guard lock(mutex_);
  // A sync that takes about a round trip has nothing to flush.
  return sync_began_ && std::max(Clock::now() - *sync_began_, latest_) > 3 * round_trip_;
}

void Flusher::time_round_trip(const std::function<void()>& sync) {
  const Clock::time_point began = Clock::now();
  sync();
  round_trip_ = Clock::now() - began;
}

void Flusher::run(const std::function<void(std::size_t)>& sync) {
  std::unique_lock lock(mutex_);
  while (writers_ > 0) {
    const auto due = std::ranges::find_if(
        unsynced_bytes_, [&](const auto& shard) { return shard.second >= interval_bytes_; });
    if (due == unsynced_bytes_.end()) {
      changed_.wait(lock);
      continue;
    }
    const std::size_t shard = due->first;
    due->second = 0;
    const Clock::time_point began = Clock::now();
    sync_began_ = began;
    lock.unlock();
    sync(shard);
    lock.lock();
    sync_began_.reset();
    latest_ = Clock::now() - began;
    round_trip_ = std::min(round_trip_, latest_);
    // Where a sync is costly in itself, as on a spinning disk, that cost is kept to a twentieth.
    changed_.wait_until(lock, began + 20 * round_trip_, [&] { return writers_ == 0; });
  }
}

} // namespace dscheckpoint::checkpoint
