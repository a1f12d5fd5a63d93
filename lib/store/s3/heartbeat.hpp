// A thread that gives signs of life, since a bucket has no lock that ends with its process.
#pragma once

#include "store/s3/folder.hpp"

#include <condition_variable>
#include <thread>

namespace dscheckpoint::store::s3 {

inline constexpr unsigned heartbeats_per_lease = 8;

class Heartbeat {
public:
  // A beat that fails is only a missed sign of life.
  Heartbeat(const Folder& folder, Clock::duration interval, std::function<void(const Folder&)> beat)
      : thread_([this, folder, interval, beat = std::move(beat)] {
          std::unique_lock lock(mutex_);
          while (!stopped_.wait_for(lock, interval, [&] { return stop_.load(); })) {
            lock.unlock();
            try {
              beat(folder.with(Patience{.stop = &stop_}));
            } catch (const std::exception&) { // NOLINT(*-empty-catch)
            }
            lock.lock();
          }
        }) {}
  Heartbeat(const Heartbeat&) = delete;
  Heartbeat& operator=(const Heartbeat&) = delete;

  ~Heartbeat() {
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

} // namespace dscheckpoint::store::s3
