// A thread that repeats a task at intervals, for as long as the object lasts.
#pragma once

#include "aio/threads.hpp"

#include <atomic>
#include <condition_variable>
#include <functional>

namespace dscheckpoint::aio {

class Ticker {
public:
  // A tick that throws is skipped. One that takes long should end once its argument is true.
  Ticker(std::chrono::steady_clock::duration interval,
         std::function<void(const std::atomic<bool>&)> tick)
      : thread_(start_thread([this, interval, tick = std::move(tick)] {
          std::unique_lock lock(mutex_);
          while (!stopped_.wait_for(lock, interval, [&] { return stop_.load(); })) {
            lock.unlock();
            try {
              tick(stop_);
            } catch (const std::exception&) { // NOLINT(*-empty-catch)
            }
            lock.lock();
          }
        })) {}
  Ticker(const Ticker&) = delete;
  Ticker& operator=(const Ticker&) = delete;

  ~Ticker() {
    std::unique_lock lock(mutex_);
    stop_ = true;
    lock.unlock();
    stopped_.notify_one();
    thread_.join();
  }

private:
  std::mutex mutex_;
  std::condition_variable stopped_;
  std::atomic<bool> stop_{false};
  std::thread thread_;
};

} // namespace dscheckpoint::aio
