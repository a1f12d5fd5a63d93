// Buffers for an operation that reads in many short passes. New pages would be zeroed for each.
#pragma once

#include "dscheckpoint/aio.hpp"

#include <map>
#include <mutex>

namespace dscheckpoint::aio {

// Threads may share it. It never holds more buffers than were once in use together.
class BufferPool {
public:
  // Of at least the size asked for, with any content. Without a pool it is a new one.
  class Loan {
  public:
    Loan(BufferPool* pool, std::size_t size_bytes)
        : buffer(pool != nullptr ? pool->take(size_bytes) : Buffer(size_bytes)), pool_(pool) {}
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan() {
      if (pool_ == nullptr) return;
      const std::lock_guard lock(pool_->mutex_);
      pool_->idle_.emplace(buffer.size(), std::move(buffer));
    }

    Buffer buffer;

  private:
    BufferPool* pool_;
  };

private:
  Buffer take(std::size_t size_bytes) {
    const std::lock_guard lock(mutex_);
    const auto fitting = idle_.lower_bound(size_bytes);
    if (fitting != idle_.end()) return std::move(idle_.extract(fitting).mapped());
    if (!idle_.empty()) idle_.erase(std::prev(fitting));
    return Buffer(size_bytes);
  }

  std::mutex mutex_;
  std::multimap<std::size_t, Buffer> idle_; // by size
};

} // namespace dscheckpoint::aio
