// Saving in the background, while the caller goes on.
#pragma once

#include "dscheckpoint/save.hpp"

#include <set>

namespace dscheckpoint {

namespace checkpoint {
struct QueuedSave;
class SaveQueue;
} // namespace checkpoint

struct BackgroundOptions {
  // The most memory that captured state may take. 0: a quarter of this process's share of the
  // machine's or the container's.
  std::uint64_t staging_bytes = 0;
  // Called about twenty times a second on a thread that is blocked in one of the calls below. An
  // exception from it ends that call; a save that was not yet captured is cancelled. It may make
  // any of those calls itself.
  std::function<void()> on_wait;
};

// Tensors that are captured after save() has returned. They must stay unchanged until the fence.
using Deferred = std::set<std::string, std::less<>>;

// A save that was started in the background. Dropping it neither cancels the save nor hides its
// failure, which the saver's next call then throws.
class PendingSave {
public:
  explicit PendingSave(std::shared_ptr<checkpoint::QueuedSave> save) : save_(std::move(save)) {}

  // Whether the caller's memory is no longer needed, so that fence() would not block.
  [[nodiscard]] bool captured() const;
  // Waits for that, and vouches that the deferred tensors did not change: only then may the save
  // commit. wait() implies it, as does the saver's next save() or wait().
  void fence() const;
  // Instead of the fence: fails the save with this cause. Returns when it has been captured.
  void cancel(std::string cause) const;

  [[nodiscard]] bool done() const;
  SaveResult wait() const; // NOLINT(*-nodiscard): returns when it is durable, or throws
  // The same for an onlooker on any thread: it is no fence, and a failure stays unnoticed.
  [[nodiscard]] SaveResult watch() const;

private:
  std::shared_ptr<checkpoint::QueuedSave> save_;
};

// Captures state in buffers that it reuses, and writes it on other threads, in call order.
// One thread at a time may call it. In a forked child it can only be destroyed, which does nothing.
class BackgroundSaver {
public:
  explicit BackgroundSaver(const BackgroundOptions& options = {});

  // Returns once the caller may change or free all of `contents` that is not deferred. It blocks
  // while two saves are unfinished or the staging memory is in use. Of contents larger than that
  // memory, the excess is written before it returns. Bad contents are refused at once, and so is
  // the call if an earlier save has failed unnoticed: that failure is thrown.
  PendingSave save(Contents contents, const std::filesystem::path& path,
                   const SaveOptions& options = {}, const Deferred& deferred = {});

  void check(); // throws the failures that nobody has seen yet
  // Waits for every save, then does the same. Call it last: the destructor also waits, but can only
  // print such a failure to stderr.
  void wait();

private:
  std::shared_ptr<checkpoint::SaveQueue> queue_;
};

} // namespace dscheckpoint
