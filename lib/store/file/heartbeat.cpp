#include "store/file/heartbeat.hpp"

#include "base/text.hpp"
#include "store/note_board.hpp"

#include <algorithm>
#include <utility>

namespace dscheckpoint::store {

Heartbeat::Heartbeat(aio::Context& context, const aio::Path& path,
                     std::chrono::milliseconds timeout)
    : file_(context, path, aio::Access::create) {
  using Duration = std::chrono::steady_clock::duration;
  static_cast<void>(file_.try_lock()); // only a hint, for those who clear away old boards
  const Duration interval =
      std::min<Duration>(Duration(timeout) / heartbeats_per_timeout, std::chrono::seconds(5));
  ticker_.emplace(interval, [this, &context](const std::atomic<bool>& /*ending*/) {
    try {
      file_.write(count_++, bytes_of("0"));
      file_.flush(); // so that other machines see it
    } catch (const std::exception& error) {
      if (std::exchange(warned_, true)) return;
      context.warn(text("could not give a sign of life: {}", error.what()));
    }
  });
}

} // namespace dscheckpoint::store
