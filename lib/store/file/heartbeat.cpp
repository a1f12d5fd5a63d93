#include "store/file/heartbeat.hpp"

#include "aio/threads.hpp"
#include "base/text.hpp"

#include <algorithm>
#include <utility>

namespace dscheckpoint::checkpoint {
namespace {

constexpr unsigned looks_per_timeout = 8;

} // namespace

Heartbeat::Heartbeat(aio::Context& context, const aio::Path& path,
                     std::chrono::milliseconds timeout)
    : context_(context), file_(context, path, aio::Access::create) {
  static_cast<void>(file_.try_lock()); // only a hint, for those who clear away old rendezvous
  const Clock::duration interval = std::min<Clock::duration>(
      Clock::duration(timeout) / looks_per_timeout, std::chrono::seconds(5));
  thread_ = aio::start_thread([this, interval] { beat(interval); });
}

Heartbeat::~Heartbeat() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stopped_.notify_all();
  thread_.join();
}

void Heartbeat::beat(Clock::duration interval) {
  bool warned = false;
  std::unique_lock lock(mutex_);
  for (std::uint64_t count = 0; !stopped_.wait_for(lock, interval, [&] { return stopping_; });) {
    try {
      file_.write(count++, bytes_of("0"));
      file_.flush(); // so that other machines see it
    } catch (const std::exception& error) {
      if (std::exchange(warned, true)) continue;
      context_.warn(text("could not give a sign of life: {}", error.what()));
    }
  }
}

Watch::Watch(aio::Context& context, std::chrono::milliseconds timeout)
    : context_(context), interval_(Clock::duration(timeout) / looks_per_timeout),
      due_(Clock::now() + interval_) {}

bool Watch::is_due() {
  if (Clock::now() < due_) return false;
  due_ = Clock::now() + interval_;
  return true;
}

Watch::Finding Watch::look_at(std::uint32_t rank, const aio::Path& heartbeat) {
  std::optional<std::uint64_t> now;
  try {
    // Opening it makes an NFS client ask the server for its size.
    now = aio::reopening([&]() -> std::optional<std::uint64_t> {
      const auto file = aio::File::open_if_present(context_, heartbeat, aio::Access::read);
      return file ? std::optional(file->status().size_bytes) : std::nullopt;
    });
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::incomplete) throw;
    now = records_[rank].seen; // no news, until the next look
  }
  Record& record = records_[rank];
  record.quiet_looks = now == record.seen ? record.quiet_looks + 1 : 0;
  record.seen = now;
  if (record.quiet_looks < looks_per_timeout) return Finding::living;
  return now ? Finding::dead : Finding::absent;
}

} // namespace dscheckpoint::checkpoint
