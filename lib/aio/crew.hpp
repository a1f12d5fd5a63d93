// Threads that wait a moment for another job before they end. An operation that works in many short
// passes so starts its threads once.
#pragma once

#include "aio/system.hpp"

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

namespace dscheckpoint::aio {

// Threads may share it, but a forked child must neither use nor destroy its parent's.
class Crew {
public:
  Crew() = default;
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  ~Crew(); // waits for every job

  // Runs `job` at once, on an idle thread or a new one, and then `on_idle`, by which time that
  // thread is free for the next job. Neither may throw.
  void start(std::function<void()> job, std::function<void()> on_idle);

  [[nodiscard]] bool is_inherited() const { return process_ != process_id(); }

private:
  struct Task {
    std::function<void()> job;
    std::function<void()> on_idle;
  };
  struct Member {
    std::thread thread;
    bool has_left = false;
  };

  void serve(Member& self, Task task);

  const std::uint64_t process_ = process_id();
  std::mutex mutex_; // for the rest
  std::condition_variable called_;
  std::list<Member> members_;
  std::deque<Task> tasks_;     // each has an idle thread set aside for it
  std::size_t idle_count_ = 0; // of the threads that are not set aside
  bool is_dismissed_ = false;
};

} // namespace dscheckpoint::aio
