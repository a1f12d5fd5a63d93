// Signs of life, which tell a slow rank from a dead one. No two machines' clocks are compared.
#pragma once

#include "aio/file.hpp"

#include <condition_variable>
#include <thread>

namespace dscheckpoint::store {

// Creates a file, holds its lock, and adds a byte to it several times in each `timeout`. Others go
// by its size, as they cannot read it where locks are mandatory.
// It has a thread of its own, so it goes on while the rank is blocked in a sync.
class Heartbeat {
public:
  Heartbeat(aio::Context& context, const aio::Path& path, std::chrono::milliseconds timeout);
  Heartbeat(const Heartbeat&) = delete;
  Heartbeat& operator=(const Heartbeat&) = delete;
  ~Heartbeat();

private:
  using Clock = std::chrono::steady_clock;

  void beat(Clock::duration interval);

  aio::Context& context_;
  aio::File file_;
  std::mutex mutex_;
  std::condition_variable stopped_;
  bool stopping_ = false;
  std::thread thread_;
};

} // namespace dscheckpoint::store
