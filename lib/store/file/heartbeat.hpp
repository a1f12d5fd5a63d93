// Signs of life, which tell a slow rank from a dead one. No two machines' clocks are compared.
#pragma once

#include "aio/file.hpp"

#include <condition_variable>
#include <map>
#include <thread>

namespace dscheckpoint::checkpoint {

using Clock = std::chrono::steady_clock;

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
  void beat(Clock::duration interval);

  aio::Context& context_;
  aio::File file_;
  std::mutex mutex_;
  std::condition_variable stopped_;
  bool stopping_ = false;
  std::thread thread_;
};

// Follows the heartbeats of other ranks. It counts its looks and not the time, so a job that was
// suspended as a whole takes nobody for dead.
class Watch {
public:
  Watch(aio::Context& context, std::chrono::milliseconds timeout);

  [[nodiscard]] bool is_due(); // true once for each round of looks
  enum class Finding { living, absent, dead };
  Finding look_at(std::uint32_t rank, const aio::Path& heartbeat);

private:
  struct Record {
    std::optional<std::uint64_t> seen; // the file's size
    unsigned quiet_looks = 0;
  };

  aio::Context& context_;
  Clock::duration interval_;
  Clock::time_point due_;
  std::map<std::uint32_t, Record> records_;
};

} // namespace dscheckpoint::checkpoint
