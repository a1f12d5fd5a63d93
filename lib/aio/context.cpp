#include "aio/context.hpp"

#include "aio/location.hpp"
#include "aio/rate_limit.hpp"
#include "aio/system.hpp"
#include "aio/worker_group.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"

#include <algorithm>
#include <chrono>
#include <thread>

namespace dscheckpoint::aio {
namespace {

constexpr unsigned default_queue_depth = 32;
constexpr std::uint64_t long_read_depth = 128;
constexpr unsigned most_default_threads = 16;
// What the default settings may spend on buffers, however large the blocks are.
constexpr std::uint64_t default_pool_bytes = std::uint64_t{96} << 20;
// Besides its queue's buffers, a worker has about this many for encoding or decoding.
constexpr std::uint64_t scratch_buffers = 2;

const char* advice_for(Cause cause) {
  switch (cause) {
  case Cause::not_found: return "Check the path";
  case Cause::exists: return "Choose another path, or ask to overwrite";
  case Cause::no_space: return "Free some space or raise the limit, then try again";
  case Cause::permission: return "Check the permissions, and that the mount is writable";
  case Cause::too_many_files: return "Raise the limit on open files, or use fewer threads";
  case Cause::unsupported: return "Use a file system that supports this call";
  case Cause::transient: return "Try again, once any other program has let go of the file";
  case Cause::stale: return "Another machine has replaced or removed the file. Open it again";
  default: return "Check the path, the device and the system log, then try again";
  }
}

ErrorKind kind_for(Cause cause) {
  if (cause == Cause::stale) return ErrorKind::incomplete;
  return cause == Cause::exists ? ErrorKind::exists : ErrorKind::io;
}

void add_once(std::vector<std::string>& messages, const std::string& message) {
  constexpr std::size_t most_messages = 100;
  if (messages.size() < most_messages && std::ranges::find(messages, message) == messages.end()) {
    messages.push_back(message);
  }
}

} // namespace

Fault os_fault(const Status& status, const Path& path) {
  return {.kind = kind_for(status.cause),
          .cause = status.code == 0 ? "it already exists" : code_text(status.code),
          .operation = status.call,
          .path = to_utf8(path),
          .os_code = status.code,
          .advice = advice_for(status.cause)};
}

void check(const Status& status, const Path& path) {
  if (!status.ok()) throw OsError(os_fault(status, path), status.cause);
}

std::string reason(const Status& status) {
  return text("{}: {}", status.call, code_text(status.code));
}

std::string in_order_fallback(const OsError& refusal) {
  return text("a write was refused ({}); writing strictly in order", refusal.fault().cause);
}

void Os::pause(std::chrono::milliseconds duration) { std::this_thread::sleep_for(duration); }

bool Backoff::try_again(Os& os) {
  constexpr unsigned immediate = 16;
  constexpr unsigned paused = 10;
  if (attempts_ == immediate + paused) return false;
  if (attempts_ >= immediate) {
    os.pause(std::chrono::milliseconds(1U << (attempts_ - immediate)));
  }
  ++attempts_;
  return true;
}

Context::Context(IoOptions options) : options_(std::move(options)) {
  const std::size_t block = options_.block_size_bytes;
  if (block < limits::min_block_bytes || block > limits::max_block_bytes ||
      block % limits::page_bytes != 0) {
    refuse("the block size must be a multiple of 4096 from 4 KiB to 64 MiB, not {}", block);
  }
  check_limit("the queue depth", options_.queue_depth, limits::max_queue_depth);
  check_limit("the thread count", options_.threads, limits::max_threads);
  if (!options_.os) options_.os = native_os();
  for (const Path& path : options_.private_as) privacy_.add_source(locate(path));
  const Backend backend = options_.backend;
  if (backend != Backend::automatic && backend != Backend::threads &&
      backend != os().preferred_backend()) {
    refuse("this system has no {} backend; use auto, threads or {}", to_string(backend),
           to_string(os().preferred_backend()));
  }
}

Context::~Context() {
  if (crew() == nullptr) std::ignore = crew_.release();
}

void Context::keep_buffers_and_threads() {
  buffer_pool_ = std::make_unique<BufferPool>();
  crew_ = std::make_unique<Crew>();
}

Context::Staffing Context::staffing(std::uint64_t job_count, std::size_t buffer_bytes) const {
  const std::uint64_t buffers = default_pool_bytes / std::max(buffer_bytes, limits::page_bytes);
  std::uint64_t workers = options_.threads;
  if (workers == 0) {
    workers = std::min<std::uint64_t>(std::clamp(usable_cores(), 2U, most_default_threads),
                                      buffers / (scratch_buffers + 2));
  }
  if (options_.queue_depth != 0) workers = std::min<std::uint64_t>(workers, options_.queue_depth);
  workers = std::max<std::uint64_t>(1, std::min(workers, job_count));

  std::uint64_t depth = options_.queue_depth;
  if (depth == 0) {
    depth = std::min(std::max<std::uint64_t>(default_queue_depth, 4 * workers),
                     buffers - std::min(buffers, scratch_buffers * workers));
  }
  depth = std::max<std::uint64_t>(1, std::min(depth / workers, job_count));
  // A virtual disk is up to a third slower to fill a buffer whose last content is still in this
  // processor's cache. More buffers cost time to map, which only a long read wins back.
  const std::uint64_t deep = std::min(buffers, long_read_depth);
  const bool is_long = options_.queue_depth == 0 && job_count >= 8 * deep;
  return {static_cast<unsigned>(workers), static_cast<unsigned>(depth),
          static_cast<unsigned>(is_long ? std::max(depth, deep / workers) : depth)};
}

std::unique_ptr<Queue> Context::make_queue(unsigned depth) {
  const bool automatic = options_.backend == Backend::automatic;
  Backend backend = automatic ? os().preferred_backend() : options_.backend;
  std::unique_ptr<Queue> queue;
  const auto make = [&] { return os().make_queue(backend, depth, queue); };
  Status status = retrying(make);
  if (!status.ok() && automatic) {
    note_fallback(text("{} is unavailable ({}); using the thread pool",
                       backend == Backend::uring ? "io_uring" : "the completion port",
                       reason(status)));
    backend = Backend::threads;
    status = retrying(make);
  }
  if (!status.ok()) {
    Fault fault = os_fault(status, {});
    fault.advice = "Use the auto or threads backend";
    throw Error(std::move(fault));
  }
  record([&](Statistics& statistics) {
    if (statistics.backend != Backend::threads) statistics.backend = backend;
  });
  return queue;
}

void Context::note_direct_io(bool direct) {
  record([&](Statistics& statistics) {
    any_buffered_ = any_buffered_ || !direct;
    statistics.direct_io = !any_buffered_;
  });
}

void Context::lock_if_asked(Buffer& buffer) {
  if (!options_.lock_memory) return;
  const int refusal = buffer.lock();
  const bool locked = refusal == 0;
  if (!locked) {
    note_fallback(
        text("memory locking is unavailable ({}); buffers stay unlocked", code_text(refusal)));
  }
  record([&](Statistics& statistics) {
    any_unlocked_ = any_unlocked_ || !locked;
    statistics.memory_locked = !any_unlocked_;
  });
}

void Context::note_fallback(const std::string& message) {
  record([&](Statistics& statistics) { add_once(statistics.fallbacks, message); });
}

void Context::warn(const std::string& message) {
  record([&](Statistics& statistics) { add_once(statistics.warnings, message); });
}

void Context::report(Progress progress) {
  if (WorkerGroup::of_this_thread(*this) != nullptr) return poll();
  {
    const std::lock_guard lock(mutex_);
    progress_ = progress;
    reported_ = std::chrono::steady_clock::now();
  }
  if (options_.rate_limit) options_.rate_limit->throw_interruption();
  if (options_.on_progress) options_.on_progress(progress);
  if (options_.cancellation) options_.cancellation->check();
  if (second_token_ != nullptr) second_token_->check();
}

Progress Context::latest_progress() const {
  const std::lock_guard lock(mutex_);
  return progress_;
}

void Context::poll() {
  if (const WorkerGroup* group = WorkerGroup::of_this_thread(*this))
    return group->leave_if_stopping();
  std::unique_lock lock(mutex_);
  if (std::chrono::steady_clock::now() - reported_ < report_interval) return;
  const Progress latest = progress_;
  lock.unlock();
  report(latest);
}

void Context::pace(std::uint64_t size_bytes) {
  if (options_.rate_limit) options_.rate_limit->wait_for(size_bytes, *this);
}

Statistics Context::statistics() const {
  const std::lock_guard lock(mutex_);
  return statistics_;
}

} // namespace dscheckpoint::aio
