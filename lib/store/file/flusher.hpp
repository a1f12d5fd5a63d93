// Syncing files while they are still being written.
#pragma once

#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

namespace dscheckpoint::store {

// A device or hypervisor with a write cache takes writes quickly and makes the final sync pay for
// all of them. Syncing along the way lets that work overlap with the rest, and the time that these
// syncs take is the only sign that such storage is the bottleneck.
class Flusher {
public:
  class Client {
  public:
    virtual ~Client() = default;
    virtual void sync_early() noexcept = 0;
  };

  // A thread of its own syncs each file that has gained `interval_bytes`.
  explicit Flusher(std::uint64_t interval_bytes);
  Flusher(const Flusher&) = delete;
  Flusher& operator=(const Flusher&) = delete;
  ~Flusher();

  // After a file's first small write. The first such call syncs it, to time a sync with no work.
  void calibrate(Client& file);
  void note_written(Client& file, std::uint64_t bytes);
  void forget(Client& file);       // waits if it is being synced
  [[nodiscard]] bool busy() const; // whether storage is emptying its cache for us right now

private:
  using Clock = std::chrono::steady_clock;

  void run();

  std::uint64_t interval_bytes_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Client*, std::uint64_t> unsynced_bytes_;
  Client* syncing_ = nullptr;
  Clock::time_point sync_began_;
  Clock::duration latest_{};
  Clock::duration round_trip_{};
  bool calibrated_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

} // namespace dscheckpoint::store
