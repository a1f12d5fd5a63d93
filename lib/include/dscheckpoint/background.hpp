// Saving in the background. A save first captures the state, by copying it into staging memory, and
// then writes the copy on another thread while the caller continues.
#pragma once

#include "dscheckpoint/save.hpp"

#include <set>

namespace dscheckpoint {

namespace checkpoint {
struct QueuedSave;
class SaveQueue;
} // namespace checkpoint

struct BackgroundOptions {
  // The limit on staging memory. 0 means a quarter of this process's share of the machine's or the
  // container's memory.
  std::uint64_t staging_bytes = 0;
  // Called about twenty times a second on a thread that is blocked in a method of BackgroundSaver
  // or PendingSave. If the callback throws, that method ends with the exception, and a save that
  // was not yet captured is cancelled. The callback may itself call any of those methods.
  std::function<void()> on_wait;
};

// The names of tensors that may be captured after save() has returned. The caller must leave them
// unchanged until PendingSave::fence() returns.
// These tensors come first in the manifest.
using Deferred = std::set<std::string, std::less<>>;

// A handle to a background save. Destroying the handle neither cancels the save nor hides its
// failure, which the BackgroundSaver's next call then throws.
class PendingSave {
public:
  explicit PendingSave(std::shared_ptr<checkpoint::QueuedSave> save) : save_(std::move(save)) {}

  // Whether the caller's memory is no longer needed, so that fence() would not block.
  [[nodiscard]] bool captured() const;
  // Waits until captured(), and confirms that the deferred tensors did not change: only then may
  // the save commit. wait() implies a fence, as does the BackgroundSaver's next save() or wait().
  void fence() const;
  // Call instead of fence() to fail the save with `cause`. Returns once captured() is true.
  void cancel(std::string cause) const;

  [[nodiscard]] bool done() const;
  SaveResult wait() const; // NOLINT(*-nodiscard): returns when it is durable, or throws
  // Like wait(), but callable from any thread. It does not fence the save, and does not mark a
  // failure as seen, so the BackgroundSaver still throws that failure.
  [[nodiscard]] SaveResult watch() const;

private:
  std::shared_ptr<checkpoint::QueuedSave> save_;
};

// Captures state in reusable staging buffers, and writes it on other threads, in call order. Only
// one thread at a time may call a saver. In a forked child a saver can only be destroyed, which
// does nothing.
class BackgroundSaver {
public:
  explicit BackgroundSaver(const BackgroundOptions& options = {});

  // Starts a save, and returns once the caller may change or free all of `contents` that is not
  // deferred. Blocks while two saves are unfinished or the staging memory is in use. If `contents`
  // exceeds the staging memory, the excess is written before the call returns. Throws at once if
  // `contents` is invalid, or if an earlier save has a failure that the caller has not seen.
  PendingSave save(Contents contents, const std::filesystem::path& path,
                   const SaveOptions& options = {}, const Deferred& deferred = {});

  void check(); // throws the failures of finished saves that the caller has not seen yet
  // Waits for every save, then throws as check() does. Call it before destroying the saver: the
  // destructor also waits, but can only print an unseen failure to stderr.
  void wait();

private:
  std::shared_ptr<checkpoint::SaveQueue> queue_;
};

} // namespace dscheckpoint
