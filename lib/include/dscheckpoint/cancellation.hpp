// Asking an operation to stop.
#pragma once

#include <atomic>
#include <functional>

namespace dscheckpoint {

// Pass a token to operations in IoOptions::cancellation. They check it about twenty times a second,
// and once more just before committing a result. A cancelled operation cleans up and throws.
class CancellationToken {
public:
  CancellationToken() = default;
  // Makes a token for a stop condition that must be polled. `poll` runs at each check, on the
  // thread that runs the operation. If `poll` throws, the operation stops with that exception.
  explicit CancellationToken(std::function<void()> poll) : poll_(std::move(poll)) {}

  // Requests cancellation, which cannot be undone. Safe on any thread and in a signal handler.
  void cancel() noexcept { cancelled_ = true; }
  void check() const; // throws ErrorKind::interrupted after cancel(), or what `poll` throws

private:
  std::function<void()> poll_;
  std::atomic<bool> cancelled_{false};
};

} // namespace dscheckpoint
