// The thread-pool backend: blocking transfers on threads that start as they are needed.
#include "aio/os.hpp"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

namespace dscheckpoint::aio {
namespace {

class ThreadQueue final : public Queue {
public:
  ThreadQueue(Os& os, unsigned depth) : os_(os), most_threads_(std::min(depth, 32U)) {
    finished_.reserve(depth);
  }

  ~ThreadQueue() override {
    {
      const std::lock_guard lock(mutex_);
      closing_ = true;
    }
    work_arrived_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  void push(const Operation& operation) override { pushed_.push_back(operation); }

  Status submit() override {
    if (pushed_.empty()) return {};
    const std::lock_guard lock(mutex_);
    waiting_.insert(waiting_.end(), pushed_.begin(), pushed_.end());
    unfinished_ += pushed_.size();
    for (; !pushed_.empty(); pushed_.pop_back()) work_arrived_.notify_one();
    while (threads_.size() < std::min(unfinished_, most_threads_)) {
      try {
        threads_.emplace_back([this] { serve(); });
      } catch (const std::system_error&) {
        most_threads_ = threads_.size(); // with none at all, reap() does the transfers
      }
    }
    return {};
  }

  Status reap(bool wait, std::vector<Completion>& out) override {
    if (const Status status = wait ? submit() : Status{}; !status.ok()) return status;
    std::unique_lock lock(mutex_);
    if (wait && threads_.empty() && !waiting_.empty()) run_one(lock);
    if (wait) work_finished_.wait(lock, [&] { return !finished_.empty(); });
    out.insert(out.end(), finished_.begin(), finished_.end());
    finished_.clear();
    return {};
  }

private:
  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      work_arrived_.wait(lock, [&] { return closing_ || !waiting_.empty(); });
      if (closing_) return;
      run_one(lock);
      work_finished_.notify_one();
    }
  }

  void run_one(std::unique_lock<std::mutex>& lock) {
    const Operation operation = waiting_.front();
    waiting_.pop_front();
    lock.unlock();
    const Completion completion = os_.transfer(operation);
    lock.lock();
    finished_.push_back(completion);
    --unfinished_;
  }

  Os& os_;
  std::size_t most_threads_;
  std::vector<Operation> pushed_;
  std::vector<std::thread> threads_;

  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::condition_variable work_finished_;
  std::deque<Operation> waiting_;
  std::vector<Completion> finished_;
  std::size_t unfinished_ = 0;
  bool closing_ = false;
};

} // namespace

std::unique_ptr<Queue> make_thread_queue(Os& os, unsigned depth) {
  return std::make_unique<ThreadQueue>(os, depth);
}

} // namespace dscheckpoint::aio
