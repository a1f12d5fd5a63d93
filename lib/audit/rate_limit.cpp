#include "audit/rate_limit.hpp"

#include "aio/forwarding_os.hpp"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace dscheckpoint::auditing {
namespace {

using aio::Status;

class Pacer {
public:
  Pacer(std::uint64_t bytes_per_second, std::function<void(const Progress&)> on_progress)
      : bytes_per_second_(static_cast<double>(bytes_per_second)),
        on_progress_(std::move(on_progress)) {}

  // Returns once this transfer, and each before it, has had its share of time.
  void wait_for(const aio::Operation& operation) {
    std::unique_lock lock(mutex_);
    // A little idle time may be made up for, or the rate would fall short of the limit.
    paid_until_ = std::max(paid_until_, seconds() - tick_seconds) +
                  static_cast<double>(operation.size_bytes) / bytes_per_second_;
    for (const double due = paid_until_; !cancellation_ && seconds() < due;) {
      woken_.wait_for(lock, std::chrono::duration<double>(std::min(due - seconds(), tick_seconds)));
      if (std::this_thread::get_id() != owner_ || seconds() >= due) continue;
      lock.unlock();
      poll();
      lock.lock();
    }
  }

  void report(const Progress& progress) {
    phase_ = progress.phase;
    latest_ = {phase_, progress.bytes_done, progress.bytes_total};
    poll();
    const std::lock_guard lock(mutex_);
    if (cancellation_) std::rethrow_exception(cancellation_);
  }

private:
  using Clock = std::chrono::steady_clock;
  static constexpr double tick_seconds = 0.05;

  // The seam may not throw, so a cancellation is kept for the next report.
  void poll() {
    try {
      if (on_progress_) on_progress_(latest_);
    } catch (...) {
      const std::lock_guard lock(mutex_);
      if (!cancellation_) cancellation_ = std::current_exception();
      woken_.notify_all();
    }
  }

  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(Clock::now() - started_).count();
  }

  double bytes_per_second_;
  Clock::time_point started_ = Clock::now();
  std::thread::id owner_ = std::this_thread::get_id(); // only it uses the next three
  std::function<void(const Progress&)> on_progress_;
  std::string phase_;
  Progress latest_{"verify"};

  std::mutex mutex_;
  std::condition_variable woken_;
  double paid_until_ = 0;
  std::exception_ptr cancellation_;
};

class PacedQueue final : public aio::Queue {
public:
  PacedQueue(Pacer& pacer, std::unique_ptr<aio::Queue> inner)
      : pacer_(pacer), inner_(std::move(inner)) {}

  void push(const aio::Operation& operation) override {
    pacer_.wait_for(operation);
    inner_->push(operation);
  }
  Status submit() override { return inner_->submit(); }
  Status reap(bool wait, std::vector<aio::Completion>& out) override {
    return inner_->reap(wait, out);
  }

private:
  Pacer& pacer_;
  std::unique_ptr<aio::Queue> inner_;
};

class PacedOs final : public aio::ForwardingOs {
public:
  PacedOs(std::shared_ptr<Pacer> pacer, std::shared_ptr<aio::Os> inner)
      : ForwardingOs(std::move(inner)), pacer_(std::move(pacer)) {}

  Status make_queue(Backend backend, unsigned depth, std::unique_ptr<aio::Queue>& out) override {
    const Status made = ForwardingOs::make_queue(backend, depth, out);
    if (made.ok()) out = std::make_unique<PacedQueue>(*pacer_, std::move(out));
    return made;
  }
  aio::Completion transfer(const aio::Operation& operation) override {
    pacer_->wait_for(operation);
    return ForwardingOs::transfer(operation);
  }

private:
  std::shared_ptr<Pacer> pacer_;
};

} // namespace

IoOptions with_rate_limit(IoOptions options, std::uint64_t bytes_per_second) {
  if (bytes_per_second == 0) return options;
  const auto pacer = std::make_shared<Pacer>(bytes_per_second, std::move(options.on_progress));
  options.on_progress = [pacer](const Progress& progress) { pacer->report(progress); };
  options.os = std::make_shared<PacedOs>(pacer, options.os ? options.os : aio::native_os());
  // A worker looks at what it has read only once its queue is full, which a low rate makes a long
  // wait. So the queue is to hold about a quarter of a second of blocks of the usual size.
  const std::uint64_t depth = std::max<std::uint64_t>(1, bytes_per_second >> 22U);
  if (options.queue_depth == 0 && depth < 32) options.queue_depth = static_cast<unsigned>(depth);
  return options;
}

} // namespace dscheckpoint::auditing
