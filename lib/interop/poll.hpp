// Lets a long loop that has no progress to show be cancelled all the same.
#pragma once

#include "aio/context.hpp"

#include <thread>

namespace dscheckpoint::interop {

// Such a loop calls it often. It throws to end the loop.
using Poll = std::function<void()>;

class Poller {
public:
  explicit Poller(const aio::Context& context) : context_(context) {}

  // On the thread that made it, this reports progress every 50 ms, and lets the callback's
  // exception pass. On any other it throws ErrorKind::interrupted if `stopping` says so.
  void operator()();

  std::function<bool()> stopping; // set it only while no worker runs

private:
  using Clock = std::chrono::steady_clock;

  const aio::Context& context_;
  std::thread::id owner_ = std::this_thread::get_id();
  Clock::time_point reported_ = Clock::now();
};

} // namespace dscheckpoint::interop
