// The threads of one operation, and the failures that stop them.
#pragma once

#include "aio/context.hpp"

#include <atomic>
#include <exception>
#include <functional>
#include <span>

namespace dscheckpoint::aio {

class WorkerGroup {
public:
  WorkerGroup(Context& context, std::string_view phase, std::uint64_t bytes_total)
      : context_(context), phase_(phase), bytes_total_(bytes_total) {}

  // Runs work(0) to work(workers - 1) side by side, reporting progress from the calling thread.
  // Returns when all have ended, and then throws every failure that was recorded or thrown.
  // `wind_up` runs before that, and ends whatever else may record one. A worker may run a group of
  // its own in the same context, which reports nothing, and stops when the worker's does.
  void run(unsigned workers, const std::function<void(unsigned)>& work,
           const std::function<void()>& wind_up = {});

  // Makes the calling thread a worker for the length of `work`, and throws what that throws.
  // Nothing reports progress for it. Another thread may stop it, and it then returns early.
  void join_for(const std::function<void()>& work);
  void stop() { stopping_ = true; }

  // Runs `job` for each index below `count`, on as many workers as suit them. Each worker has a
  // buffer of `scratch_bytes`, which it passes to its jobs.
  using Job = std::function<void(std::size_t index, std::span<std::byte> scratch)>;
  void for_each(std::size_t count, std::size_t scratch_bytes, const Job& job);

  // The numbers below a count, each for one worker, until the group is stopping.
  class Tickets {
  public:
    Tickets(const WorkerGroup& group, std::uint64_t count) : group_(group), count_(count) {}
    [[nodiscard]] std::optional<std::uint64_t> take();

  private:
    const WorkerGroup& group_;
    std::uint64_t count_;
    std::atomic<std::uint64_t> next_{0};
  };

  // Workers start nothing new once this is true, and finish what is in flight.
  [[nodiscard]] bool stopping() const { return stopping_; }
  void leave_if_stopping() const; // ends the worker's work by an exception that is no failure
  void fail(Fault fault);
  void advance(std::uint64_t bytes) { bytes_done_ += bytes; }

  void guarded(const std::function<void()>& work); // records what `work` throws

  // Null unless it is a worker of that operation. A Source or a Sink may start another.
  static const WorkerGroup* of_this_thread(const Context& context);

private:
  void report();

  Context& context_;
  std::string_view phase_;
  std::uint64_t bytes_total_;
  std::atomic<std::uint64_t> bytes_done_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::vector<Fault> faults_;
  std::exception_ptr foreign_; // not ours: from a Source, a Sink, a callback or the allocator
};

} // namespace dscheckpoint::aio
