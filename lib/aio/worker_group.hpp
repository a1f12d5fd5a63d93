// The threads of one operation, and its sticky failure.
#pragma once

#include "aio/context.hpp"

#include <atomic>
#include <exception>
#include <functional>

namespace dscheckpoint::aio {

class WorkerGroup {
public:
  WorkerGroup(const Context& context, std::string_view phase, std::uint64_t bytes_total)
      : context_(context), phase_(phase), bytes_total_(bytes_total) {}

  // Runs work(0) to work(workers - 1) side by side, reporting progress from the calling thread.
  // Returns when all have ended, and then throws every failure that was recorded or thrown.
  void run(unsigned workers, const std::function<void(unsigned)>& work);

  // Workers start nothing new once this is true, and finish what is in flight.
  [[nodiscard]] bool stopping() const { return stopping_; }
  void fail(Fault fault);
  void advance(std::uint64_t bytes) { bytes_done_ += bytes; }

  void guarded(const std::function<void()>& work); // records what `work` throws

private:
  void report();

  const Context& context_;
  std::string_view phase_;
  std::uint64_t bytes_total_;
  std::atomic<std::uint64_t> bytes_done_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::vector<Fault> faults_;
  std::exception_ptr foreign_; // not ours: from a Source, a Sink, a callback or the allocator
};

} // namespace dscheckpoint::aio
