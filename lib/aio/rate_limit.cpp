#include "aio/rate_limit.hpp"

#include "aio/worker_group.hpp"

#include <algorithm>
#include <thread>

namespace dscheckpoint::aio {

void RateLimit::wait_for(std::uint64_t size_bytes, Context& context) {
  const auto elapsed = [&] { return Seconds(Clock::now() - started_); };
  const WorkerGroup* group = WorkerGroup::of_this_thread(context);
  std::unique_lock lock(mutex_);
  // A little idle time may be made up for, or the rate would fall short of the limit.
  paid_until_ = std::max<Seconds>(paid_until_, elapsed() - report_interval) +
                Seconds(static_cast<double>(size_bytes) / bytes_per_second_);
  for (const Seconds due = paid_until_; !interruption_ && elapsed() < due;) {
    if (group != nullptr && group->stopping()) return;
    lock.unlock();
    std::this_thread::sleep_for(std::min<Seconds>(due - elapsed(), report_interval));
    std::exception_ptr thrown;
    try {
      if (group == nullptr) context.poll();
    } catch (...) {
      thrown = std::current_exception();
    }
    lock.lock();
    if (!interruption_) interruption_ = thrown;
  }
}

void RateLimit::throw_interruption() const {
  const std::lock_guard lock(mutex_);
  if (interruption_) std::rethrow_exception(interruption_);
}

IoOptions with_rate_limit(IoOptions options, std::uint64_t bytes_per_second) {
  if (bytes_per_second == 0) return options;
  options.rate_limit = std::make_shared<RateLimit>(bytes_per_second);
  // A worker looks at what it has read only once its queue is full, which a low rate makes a long
  // wait. So the queue is to hold about a quarter of a second of blocks of the usual size.
  const std::uint64_t depth = std::max<std::uint64_t>(1, bytes_per_second >> 22U);
  if (options.queue_depth == 0 && depth < 32) options.queue_depth = static_cast<unsigned>(depth);
  return options;
}

} // namespace dscheckpoint::aio
