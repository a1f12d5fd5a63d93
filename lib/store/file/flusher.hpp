// Syncing shards while they are still being written.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <optional>

namespace dscheckpoint::checkpoint {

// A device or hypervisor with a write cache takes writes quickly and makes the final sync pay for
// all of them. Syncing along the way lets that work overlap with the rest, and the time that these
// syncs take is the only sign that such storage is the bottleneck.
class Flusher {
public:
  Flusher(std::uint64_t interval_bytes, unsigned writers)
      : interval_bytes_(interval_bytes), writers_(writers) {}

  void note_written(std::size_t shard, std::uint64_t bytes);
  void note_finished(std::size_t shard);
  void note_writer_ended();
  [[nodiscard]] bool busy() const; // whether storage is emptying its cache for us right now

  // Before the writers start: `sync` has next to nothing to flush.
  void time_round_trip(const std::function<void()>& sync);
  // Calls sync(shard) for shards that have gained an interval's worth, until all writers end.
  void run(const std::function<void(std::size_t)>& sync);

private:
  using Clock = std::chrono::steady_clock;

  std::uint64_t interval_bytes_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  unsigned writers_;
  std::map<std::size_t, std::uint64_t> unsynced_bytes_; // by shard
  std::optional<Clock::time_point> sync_began_;
  Clock::duration latest_{};
  Clock::duration round_trip_{};
};

} // namespace dscheckpoint::checkpoint
