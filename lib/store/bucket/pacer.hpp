// Spaces out all of a process's requests to a bucket whose server has asked for fewer.
#pragma once

#include <atomic>
#include <chrono>
#include <mutex>

namespace dscheckpoint::store::bucket {

// The gap between the starts of two requests is zero until the server refuses a request. It then
// doubles with each refusal, and shrinks with each success. Threads may share a Pacer.
class Pacer {
public:
  using Clock = std::chrono::steady_clock;

  // Returns zero if a request may start now. Otherwise returns how long to wait before asking
  // again. There is no queue, since a signal handler may save while its thread is waiting.
  Clock::duration ask();
  // Records the refusal of a request that began at `started`. No request starts for `hold`.
  void slow_down(Clock::time_point started, Clock::duration hold, Clock::duration longest_gap);
  void speed_up(); // records a success
  [[nodiscard]] bool has_ever_succeeded() const { return has_succeeded_; }

private:
  std::atomic<bool> is_pacing_{false};
  std::atomic<bool> has_succeeded_{false};
  std::mutex mutex_;
  Clock::duration gap_{};
  Clock::time_point slowed_;
  Clock::time_point next_start_;
  Clock::time_point held_until_;
};

} // namespace dscheckpoint::store::bucket
