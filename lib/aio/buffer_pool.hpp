// Buffers for an operation that reads in many short passes. New pages would be zeroed for each.
#pragma once

#include "aio/system.hpp"
#include "dscheckpoint/aio.hpp"

#include <map>
#include <mutex>
#include <utility>

namespace dscheckpoint::aio {

// Threads may share it. Of each size, it holds about as many buffers as were once in use together.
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

  void clear() {
    const std::lock_guard lock(mutex_);
    idle_.clear();
  }

private:
  Buffer take(std::size_t size_bytes) {
    const std::lock_guard lock(mutex_);
    if (std::exchange(process_, process_id()) != process_id()) idle_.clear(); // a fork has no pages
    const auto fitting = idle_.lower_bound(size_bytes);
    // A much larger buffer would be missed by the next borrower of its own size.
    if (fitting != idle_.end() && fitting->first / 4 <= size_bytes) {
      return std::move(idle_.extract(fitting).mapped());
    }
    if (fitting != idle_.begin() && std::prev(fitting)->first > size_bytes / 4) {
      idle_.erase(std::prev(fitting));
    }
    return Buffer(size_bytes);
  }

  std::mutex mutex_;
  std::uint64_t process_ = process_id();
  std::multimap<std::size_t, Buffer> idle_; // by size
};

} // namespace dscheckpoint::aio
