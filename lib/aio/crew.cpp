#include "aio/crew.hpp"

#include "aio/threads.hpp"

#include <chrono>

namespace dscheckpoint::aio {

Crew::~Crew() {
  {
    const std::lock_guard lock(mutex_);
    is_dismissed_ = true;
  }
  called_.notify_all();
  for (Member& member : members_) member.thread.join();
}

void Crew::start(std::function<void()> job, std::function<void()> on_idle) {
  Task task{std::move(job), std::move(on_idle)};
  std::unique_lock lock(mutex_);
  if (idle_count_ > 0) {
    tasks_.push_back(std::move(task));
    --idle_count_;
    lock.unlock();
    return called_.notify_one();
  }
  members_.remove_if([](Member& member) {
    if (member.has_left) member.thread.join();
    return member.has_left;
  });
  std::list<Member> added(1);
  Member& member = added.front();
  member.thread = start_thread(
      [this, &member, first = std::move(task)]() mutable { serve(member, std::move(first)); });
  members_.splice(members_.end(), added);
}

void Crew::serve(Member& self, Task task) {
  // A program that forks or exits after a pause then has none of our threads.
  constexpr std::chrono::milliseconds patience(100);
  while (true) {
    task.job();
    std::unique_lock lock(mutex_);
    ++idle_count_;
    lock.unlock();
    task.on_idle();
    lock.lock();
    called_.wait_for(lock, patience, [&] { return !tasks_.empty() || is_dismissed_; });
    if (tasks_.empty()) {
      --idle_count_;
      self.has_left = true;
      return;
    }
    task = std::move(tasks_.front());
    tasks_.pop_front();
  }
}

} // namespace dscheckpoint::aio
