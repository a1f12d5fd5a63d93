#include "store/file/heartbeat.hpp"

#include "aio/threads.hpp"
#include "base/text.hpp"
#include "store/note_board.hpp"

#include <algorithm>
#include <utility>

namespace dscheckpoint::store {

Heartbeat::Heartbeat(aio::Context& context, const aio::Path& path,
                     std::chrono::milliseconds timeout)
    : context_(context), file_(context, path, aio::Access::create) {
  static_cast<void>(
      file_.try_lock()); // only a hint, for those who clear away old rendezvous folders
  const Clock::duration interval = std::min<Clock::duration>(
      Clock::duration(timeout) / heartbeats_per_timeout, std::chrono::seconds(5));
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

} // namespace dscheckpoint::store
