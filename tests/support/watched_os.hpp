// An Os that wraps another. It lets a test decide the result of every call and the order of
// completions, records what was asked of it, and notices misuse.
#pragma once

#include "aio/os.hpp"

#include <chrono>
#include <functional>
#include <map>
#include <mutex>
#include <optional>

namespace dscheckpoint::testing {

using aio::Path;

// clang-format off
enum class Call {
  make_queue, submit, reap, open, create, leave_direct, read, write, allocate, resize, advise, lock,
  handle_status, sync, close, path_status, volume_status, list, make_directory, rename,
  rename_exclusive, exchange, link, remove, remove_directory, sync_directory, permissions,
  real_path, set_owner, set_mode, read_link,
};
// clang-format on

const char* name_of(Call call);

struct Event {
  Call call;
  Path path;            // of the file or directory; the second of two names; empty for a queue
  bool direct = false;  // the handle bypasses the page cache, or is asked to
  bool written = false; // something was written through the handle
  Backend backend = Backend::automatic; // the one that make_queue is asked for
};

// What becomes of one call. By default it runs and reports its own result.
struct Fate {
  std::optional<aio::Status> report; // given to the library in place of the real result
  bool runs = true;                  // a close runs regardless, as the seam promises
  bool refuse_direct = false;        // an open gives a buffered file
  std::uint32_t (*shorten)(std::uint32_t size_bytes) = nullptr; // the bytes that a transfer moves

  static Fate fail(aio::Cause cause, int code) { return {aio::Status{cause, code}, false}; }
  static Fate fail(int code); // by errno on every system, so aio::status_of cannot serve
  static Fate pretend() { return {aio::Status{}, false}; }
};

// When, and in which order, a queue hands over finished transfers. With `slow` and `instant` the
// volume is reported as a disk, wherever the files are.
enum class Pace {
  real,       // as the wrapped queue does
  one_by_one, // one for each reap, so that what happens next does not depend on the disk
  slow,       // one by one, and none until it is waited for
  instant,    // all that are in flight, at every reap
  shuffled,   // as `slow`, in an order drawn from the seed
};

// What a WatchedOs has been asked for, whether or not the call then ran.
struct Seen {
  std::vector<Path> created; // files and folders
  std::uint64_t bytes_queued_to_write = 0;
  std::size_t syncs = 0;
  std::size_t queues = 0;   // only those that were made
  unsigned overtakings = 0; // completions handed over before an older one
  // Each of these is the greatest that any one queue reached.
  std::size_t in_flight = 0;
  std::size_t batch = 0;
  std::size_t in_flight_at_refill = 0; // at a push that follows a completion
  std::size_t transfer_bytes = 0;
};

class WatchedOs final : public aio::Os {
public:
  using Hook = std::function<Fate(const Event&)>; // called from any thread, with no lock held

  explicit WatchedOs(std::shared_ptr<aio::Os> inner = aio::native_os())
      : inner_(std::move(inner)) {}

  // Set these before the first call.
  Hook hook;
  Pace pace = Pace::one_by_one;
  unsigned shuffle_seed = 0;
  // Opens every file buffered, so that a transfer can be cut at any byte, and yet grants direct I/O
  // and holds the library to its alignment rules. That works on any file system.
  bool simulates_direct_io = false;
  std::function<void(std::chrono::milliseconds)> on_pause; // replaces the wait before a retry

  // From now on `call` fails with the errno `code`, and the hook is not asked. 0 ends that.
  void refuse(Call call, int code);

  [[nodiscard]] Seen seen() const;
  // Broken rules of the seam and, as the operation should be over, handles that are still open.
  [[nodiscard]] std::vector<std::string> misuses() const;

  using Status = aio::Status;
  using Handle = aio::Handle;
  [[nodiscard]] Backend preferred_backend() const override { return inner_->preferred_backend(); }
  Status make_queue(Backend backend, unsigned depth, std::unique_ptr<aio::Queue>& out) override;
  Status open(const Path& path, aio::Access access, bool direct, Handle& out,
              Status& direct_status) override;
  Status leave_direct(Handle handle) override;
  aio::Completion transfer(const aio::Operation& operation) override;
  Status allocate(Handle handle, std::uint64_t size_bytes) override;
  Status resize(Handle handle, std::uint64_t size_bytes) override;
  Status advise(Handle handle, aio::Advice advice, std::uint64_t offset,
                std::uint64_t size_bytes) override;
  Status try_lock(Handle handle) override;
  Status status(Handle handle, aio::FileStatus& out) override;
  Status sync(Handle handle) override;
  Status flush(Handle handle) override; // it counts as the close of what was written
  Status close(Handle handle) override;
  Status status(const Path& path, bool follow_link, aio::FileStatus& out) override;
  Status volume_status(const Path& path, aio::VolumeStatus& out) override;
  Status list(const Path& directory, std::vector<std::string>& names) override;
  Status make_directory(const Path& path) override;
  Status rename(const Path& from, const Path& to, bool replace) override;
  Status exchange(const Path& one, const Path& other) override;
  Status link(const Path& from, const Path& to) override;
  Status read_link(const Path& path, Path& out) override;
  Status remove(const Path& path) override;
  Status remove_directory(const Path& path) override;
  Status sync_directory(const Path& path) override;
  Status create_limited(const Path& path, aio::Sharing sharing, bool direct, Handle& out,
                        Status& direct_status) override;
  Status make_limited_directory(const Path& path, aio::Sharing sharing) override;
  Status permissions(const Path& path, aio::Permissions& out) override;
  Status real_path(const Path& path, Path& out) override;
  Status set_owner(Handle handle, std::uint32_t owner, std::uint32_t group) override;
  Status set_mode(Handle handle, const aio::Permissions& permissions) override;
  void pause(std::chrono::milliseconds duration) override;

private:
  class Queue;
  struct OpenFile {
    Path path;
    bool direct = false;
    bool written = false;
    unsigned in_flight = 0;
  };

  Status open_as(const Path& path, aio::Access access, std::optional<aio::Sharing> sharing,
                 bool direct, Handle& out, Status& direct_status);
  Fate decide(const Event& event);
  template <class Real> Status pass(const Event& event, Real&& real);
  Event event_for(Call call, Handle handle);
  // Returns the transfer's result if it is not to run. Else it may have shortened `operation`.
  std::optional<aio::Completion> begin_transfer(aio::Operation& operation);
  void end_transfer(Handle handle);
  void note_misuse(std::string what);

  std::shared_ptr<aio::Os> inner_;
  mutable std::mutex mutex_;
  std::map<Call, int> refusals_;
  std::map<Handle, OpenFile> files_;
  std::vector<std::string> misuses_;
  Seen seen_;
};

} // namespace dscheckpoint::testing
