// A wrapper of the seam that lets a test decide the fate of every call, and that notices misuse.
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
  rename_exclusive, link, remove, remove_directory, sync_directory,
};
// clang-format on

const char* name_of(Call call);

struct Event {
  Call call;
  Path path;            // of the file or directory; a rename's target; empty for a queue
  bool direct = false;  // the handle bypasses the page cache, or is asked to
  bool written = false; // something was written through the handle
};

// What becomes of one call. By default it runs and reports its own result.
struct Fate {
  std::optional<aio::Status> report; // given to the library in place of the real result
  bool runs = true;                  // a close runs regardless, as the seam promises
  bool refuse_direct = false;        // an open gives a buffered file
  std::uint32_t (*shorten)(std::uint32_t size_bytes) = nullptr; // the bytes that a transfer moves

  static Fate fail(aio::Cause cause, int code) { return {aio::Status{cause, code}, false}; }
  static Fate pretend() { return {aio::Status{}, false}; }
};

// Files below are always opened buffered, so that a transfer can be cut at any byte. The wrapper
// grants direct I/O itself and holds the library to its alignment rules, on any file system.
class WatchedOs final : public aio::Os {
public:
  using Hook = std::function<Fate(const Event&)>; // called from any thread, with no lock held

  // With a `shuffle_seed`, queued transfers complete in an order drawn from it.
  WatchedOs(std::shared_ptr<aio::Os> inner, Hook hook, unsigned shuffle_seed = 0)
      : inner_(std::move(inner)), hook_(std::move(hook)), shuffle_seed_(shuffle_seed) {}

  // Broken rules of the seam and, as the operation should be over, handles that are still open.
  [[nodiscard]] std::vector<std::string> misuses() const;
  [[nodiscard]] unsigned overtakings() const; // completions handed over before an older one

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
  Status link(const Path& from, const Path& to) override;
  Status remove(const Path& path) override;
  Status remove_directory(const Path& path) override;
  Status sync_directory(const Path& path) override;
  void pause(std::chrono::milliseconds duration) override { on_pause(duration); }

  std::function<void(std::chrono::milliseconds)> on_pause = [](auto) {}; // set it before any call

private:
  class Queue;
  struct OpenFile {
    Path path;
    bool direct = false;
    bool written = false;
    unsigned in_flight = 0;
  };

  template <class Real> Status pass(const Event& event, Real&& real);
  Event event_for(Call call, Handle handle);
  // Returns the transfer's result if it is not to run. Else it may have shortened `operation`.
  std::optional<aio::Completion> begin_transfer(aio::Operation& operation);
  void end_transfer(Handle handle);
  void note_misuse(std::string what);

  std::shared_ptr<aio::Os> inner_;
  Hook hook_;
  unsigned shuffle_seed_;
  mutable std::mutex mutex_;
  std::map<Handle, OpenFile> files_;
  std::vector<std::string> misuses_;
  unsigned overtakings_ = 0;
};

} // namespace dscheckpoint::testing
