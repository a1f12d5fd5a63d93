// Asking an operation to stop.
#pragma once

#include <atomic>
#include <functional>

namespace dscheckpoint {

// Give it to operations in IoOptions::cancellation. They check it about twenty times a second, and
// once more just before a result is committed. One that is cancelled cleans up and throws.
class CancellationToken {
public:
  CancellationToken() = default;
  // For a reason to stop that has to be looked for. `poll` runs at each check, on the thread that
  // runs the operation. If it throws, the operation stops with that exception.
  explicit CancellationToken(std::function<void()> poll) : poll_(std::move(poll)) {}

  // Any thread may call it, and so may a signal handler. It cannot be undone.
  void cancel() noexcept { cancelled_ = true; }
  void check() const; // throws ErrorKind::interrupted after cancel(), or what `poll` throws

private:
  std::function<void()> poll_;
  std::atomic<bool> cancelled_{false};
};

} // namespace dscheckpoint
