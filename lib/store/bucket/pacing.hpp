// How an operation's requests wait for a server that has asked for fewer of them.
#pragma once

#include "store/bucket/bucket.hpp"
#include "store/bucket/pacer.hpp"

#include <thread>

namespace dscheckpoint::store::bucket {

// Belongs to one Bucket, and threads may share it. All Pacings of a process that have the same
// `place` use one Pacer. Their limits are in proportion to the stall timeout.
class Pacing {
public:
  Pacing(const Bucket& bucket, const std::string& place);

  // Like Bucket::heed(). It also records a cancellation, for the operation's other threads.
  void heed(Patience patience);
  void sleep(Clock::duration length, Patience patience);
  // These two are for a request whose first attempt was due at `start`.
  void heed_while_throttled(Patience patience, Clock::time_point start);
  void wait_for_turn(Patience patience, Clock::time_point start);
  // Records the refusal of an attempt that began at `sent`. The server may have named a pause.
  void slow_down(Clock::time_point sent, Clock::duration retry_after = {});
  void speed_up() { pacer_.speed_up(); }

  [[nodiscard]] bool has_ever_succeeded() const { return pacer_.has_ever_succeeded(); }
  [[nodiscard]] Clock::duration longest_gap() const;        // between requests: 2 s by default
  [[nodiscard]] Clock::duration longest_throttling() const; // of one request: 10 min by default

private:
  const Bucket& bucket_;
  Pacer& pacer_;
  std::thread::id opener_ = std::this_thread::get_id();
  std::atomic<bool> is_cancelled_{false};
};

} // namespace dscheckpoint::store::bucket
