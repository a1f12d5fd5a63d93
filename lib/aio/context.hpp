// One operation's view of the OS: its settings, its statistics, and its errors.
#pragma once

#include "aio/buffer_pool.hpp"
#include "aio/crew.hpp"
#include "aio/os.hpp"
#include "aio/privacy.hpp"
#include "dscheckpoint/aio.hpp"

#include <map>
#include <mutex>

namespace dscheckpoint::aio {

// A call that failed, for a caller that can do something about one cause.
class OsError : public Error {
public:
  OsError(Fault fault, Cause cause) : Error(std::move(fault)), cause_(cause) {}
  [[nodiscard]] Cause cause() const { return cause_; }
  [[nodiscard]] bool is_refusal() const { return Status{cause_}.refused(); }

private:
  Cause cause_;
};

// The fault for a failed call: its name, the OS's words and code, and advice for that cause.
Fault os_fault(const Status& status, const Path& path);
void check(const Status& status, const Path& path);    // throws an OsError
std::string reason(const Status& status);              // "fcntl: Invalid argument"
std::string in_order_fallback(const OsError& refusal); // the note for a write that is made again

inline constexpr std::chrono::milliseconds report_interval(50);

// Counts transient failures in a row and pauses between them, for about a second in all.
class Backoff {
public:
  [[nodiscard]] bool try_again(Os& os);

private:
  unsigned attempts_ = 0;
};

// Safe to share between threads. It must outlive the files and channels made with it.
class Context {
public:
  explicit Context(IoOptions options); // validates them
  ~Context();

  [[nodiscard]] Os& os() const { return *options_.os; }
  [[nodiscard]] const IoOptions& options() const { return options_; }
  [[nodiscard]] Privacy& privacy() { return privacy_; } // who may read what this context creates

  // How many workers to start for `job_count` transfers, and how many each keeps in flight.
  struct Staffing {
    unsigned workers;
    unsigned depth;
    unsigned read_depth; // the same, or more for a long read
  };
  [[nodiscard]] Staffing staffing(std::uint64_t job_count, std::size_t buffer_bytes) const;

  std::unique_ptr<Queue> make_queue(unsigned depth);
  // For an operation of many short passes. Call it before any worker runs.
  void keep_buffers_and_threads();
  // Both are null without that call. A forked child has no crew either.
  [[nodiscard]] BufferPool* buffer_pool() const { return buffer_pool_.get(); }
  [[nodiscard]] Crew* crew() const {
    return crew_ && !crew_->is_inherited() ? crew_.get() : nullptr;
  }

  // Repeats `call` while it fails transiently. Never for a sync or a close.
  template <class Call> Status retrying(Call&& call) {
    for (Backoff backoff;;) {
      const Status status = call();
      if (status.cause != Cause::transient || !backoff.try_again(os())) return status;
      record([](Statistics& statistics) { ++statistics.retries; });
    }
  }

  // Runs a whole operation, and gives its result, or its Error, the statistics.
  template <class Work> auto with_statistics(Work&& work) {
    try {
      auto result = work();
      result.statistics = statistics();
      return result;
    } catch (Error& error) {
      error.set_statistics(statistics());
      throw;
    }
  }

  template <class Update> void record(Update&& update) {
    const std::lock_guard lock(mutex_);
    update(statistics_);
  }
  void note_direct_io(bool direct);
  void lock_if_asked(Buffer& buffer);
  void note_fallback(const std::string& message); // each message is kept once
  void warn(const std::string& message);
  [[nodiscard]] Statistics statistics() const;

  // Tells `on_progress`, and throws if the operation is to stop. On a worker it only does poll().
  void report(Progress progress);
  [[nodiscard]] Progress latest_progress() const;
  // For a long loop with no progress to show, on any thread. Throws if the loop is to end.
  void poll();
  // A second token to check, until it is set to null. Only while no worker runs.
  void also_obey(const CancellationToken* token) { second_token_ = token; }
  void pace(std::uint64_t size_bytes); // before a transfer; waits if there is a rate limit

  // What a store keeps for the length of the operation. The first call for a name makes it.
  template <class Kept, class... Arguments>
  Kept& kept(const std::string& name, Arguments&&... arguments) {
    const std::lock_guard lock(kept_mutex_);
    std::shared_ptr<void>& entry = kept_[name];
    if (!entry) entry = std::make_shared<Kept>(std::forward<Arguments>(arguments)...);
    return *static_cast<Kept*>(entry.get());
  }

private:
  friend Path locate(Context& context, const Path& typed);

  IoOptions options_;
  Privacy privacy_{*this};
  bool anchored_ = false; // relative paths no longer depend on the working directory
  mutable std::mutex mutex_;
  const CancellationToken* second_token_ = nullptr;
  Progress progress_{"verify"};
  std::chrono::steady_clock::time_point reported_ = std::chrono::steady_clock::now();
  Statistics statistics_;
  bool any_buffered_ = false;
  bool any_unlocked_ = false;
  std::unique_ptr<BufferPool> buffer_pool_;
  std::unique_ptr<Crew> crew_;
  std::mutex kept_mutex_;
  std::map<std::string, std::shared_ptr<void>> kept_;
};

} // namespace dscheckpoint::aio
