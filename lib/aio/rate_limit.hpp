// A limit on the bytes that some operations transfer in a second, all together.
#pragma once

#include "aio/context.hpp"

#include <exception>

namespace dscheckpoint::aio {

class RateLimit {
public:
  explicit RateLimit(std::uint64_t bytes_per_second)
      : bytes_per_second_(static_cast<double>(bytes_per_second)) {}

  // Returns once this transfer, and each before it, has had its share of time, or the operation is
  // to stop. A transfer that threw the reason would pass for a failed one, so it is kept.
  void wait_for(std::uint64_t size_bytes, Context& context);
  void throw_interruption() const; // the reason that was kept, if any

private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  double bytes_per_second_;
  Clock::time_point started_ = Clock::now();
  mutable std::mutex mutex_;
  Seconds paid_until_{};
  std::exception_ptr interruption_;
};

// Options under which all transfers together stay within the rate; 0 changes nothing.
IoOptions with_rate_limit(IoOptions options, std::uint64_t bytes_per_second);

} // namespace dscheckpoint::aio
