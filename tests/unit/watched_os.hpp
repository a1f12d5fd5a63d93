// The real operating system, watched, and made to lack the calls that some mounts lack.
#pragma once

#include "aio/os.hpp"

#include <algorithm>
#include <cerrno>
#include <functional>
#include <map>
#include <mutex>

namespace dscheckpoint::testing {

class WatchedOs final : public aio::Os {
public:
  using Status = aio::Status;
  using Path = aio::Path;
  using Handle = aio::Handle;

  struct Seen {
    std::vector<Path> created; // files and folders
    std::uint64_t bytes_queued_to_write = 0;
    std::size_t queues = 0;
    std::size_t syncs = 0;
    // Each of these is the greatest that any one queue reached.
    std::size_t in_flight = 0;
    std::size_t batch = 0;
    std::size_t in_flight_at_refill = 0; // at a push that follows a completion
    std::size_t transfer_bytes = 0;
  };

  // With `slow`, no transfer ends until it is waited for. With `instant`, all have ended whenever
  // anyone looks. Both pass for a disk, wherever the files are. Set it before the first call.
  enum class Pace { real, slow, instant };
  Pace pace = Pace::real;
  std::size_t fail_only_sync = 0; // that one, counting from 1, gives EIO. Set it first too.
  std::function<void()> on_pause; // runs in place of the wait before a retry

  void pause(std::chrono::milliseconds duration) override {
    on_pause ? on_pause() : real_->pause(duration);
  }

  // From now on the named method fails with `code`, or with 0 works again.
  void refuse(const std::string& method, int code) {
    const std::lock_guard lock(mutex_);
    refusals_[method] = code;
  }

  Seen seen() {
    const std::lock_guard lock(mutex_);
    return seen_;
  }

  [[nodiscard]] Backend preferred_backend() const override { return real_->preferred_backend(); }

  Status make_queue(Backend backend, unsigned depth, std::unique_ptr<aio::Queue>& out) override {
    const Status status = unless(backend == Backend::threads ? "thread_queue" : "native_queue",
                                 [&] { return real_->make_queue(backend, depth, out); });
    if (!status.ok()) return status;
    out = std::make_unique<WatchedQueue>(*this, std::move(out));
    const std::lock_guard lock(mutex_);
    ++seen_.queues;
    return status;
  }

  Status open(const Path& path, aio::Access access, bool direct, Handle& out,
              Status& direct_status) override {
    if (access == aio::Access::create) note_created(path);
    const Status refusal = unless("direct", [] { return Status{}; });
    const Status status = real_->open(path, access, direct && refusal.ok(), out, direct_status);
    if (direct && !refusal.ok()) direct_status = refusal;
    return status;
  }

  Status make_directory(const Path& path) override {
    note_created(path);
    return real_->make_directory(path);
  }

  Status allocate(Handle handle, std::uint64_t size) override {
    return unless("allocate", [&] { return real_->allocate(handle, size); });
  }
  Status resize(Handle handle, std::uint64_t size) override {
    return unless("resize", [&] { return real_->resize(handle, size); });
  }
  Status try_lock(Handle handle) override {
    return unless("try_lock", [&] { return real_->try_lock(handle); });
  }
  Status sync(Handle handle) override {
    {
      const std::lock_guard lock(mutex_);
      if (++seen_.syncs == fail_only_sync) return failure(EIO, "sync");
    }
    return unless("sync", [&] { return real_->sync(handle); });
  }
  Status flush(Handle handle) override {
    return unless("close", [&] { return real_->flush(handle); });
  }
  Status close(Handle handle) override {
    const Status status = real_->close(handle);
    return unless("close", [&] { return status; });
  }
  Status rename(const Path& from, const Path& to, bool replace) override {
    return unless("rename", [&] {
      return unless(replace ? "rename" : "rename_new",
                    [&] { return real_->rename(from, to, replace); });
    });
  }
  Status link(const Path& from, const Path& to) override {
    return unless("link", [&] { return real_->link(from, to); });
  }
  Status sync_directory(const Path& path) override {
    return unless("sync_directory", [&] { return real_->sync_directory(path); });
  }

  Status leave_direct(Handle handle) override { return real_->leave_direct(handle); }
  aio::Completion transfer(const aio::Operation& operation) override {
    return real_->transfer(operation);
  }
  Status advise(Handle handle, aio::Advice advice, std::uint64_t offset,
                std::uint64_t size) override {
    return unless("advise", [&] { return real_->advise(handle, advice, offset, size); });
  }
  Status status(Handle handle, aio::FileStatus& out) override { return real_->status(handle, out); }
  Status status(const Path& path, bool follow, aio::FileStatus& out) override {
    return real_->status(path, follow, out);
  }
  Status volume_status(const Path& path, aio::VolumeStatus& out) override {
    return pace == Pace::real ? real_->volume_status(path, out) : Status{};
  }
  Status list(const Path& path, std::vector<std::string>& names) override {
    return real_->list(path, names);
  }
  Status remove(const Path& path) override { return real_->remove(path); }
  Status remove_directory(const Path& path) override { return real_->remove_directory(path); }

private:
  // Hands over one completion at a time, so that what the engine does next does not depend on how
  // fast the disk was.
  class WatchedQueue final : public aio::Queue {
  public:
    WatchedQueue(WatchedOs& os, std::unique_ptr<aio::Queue> real)
        : os_(os), real_(std::move(real)) {}

    void push(const aio::Operation& operation) override {
      const std::lock_guard lock(os_.mutex_);
      Seen& seen = os_.seen_;
      if (reaped_) seen.in_flight_at_refill = std::max(seen.in_flight_at_refill, in_flight_);
      reaped_ = false;
      seen.in_flight = std::max(seen.in_flight, ++in_flight_);
      seen.batch = std::max(seen.batch, ++batch_);
      seen.transfer_bytes = std::max<std::size_t>(seen.transfer_bytes, operation.size_bytes);
      if (operation.direction == aio::Direction::write) {
        seen.bytes_queued_to_write += operation.size_bytes;
      }
      real_->push(operation);
    }

    Status submit() override {
      batch_ = 0;
      return real_->submit();
    }

    Status reap(bool wait, std::vector<aio::Completion>& out) override {
      if (os_.pace == Pace::slow && !wait) return {};
      if (os_.pace == Pace::instant) return reap_all(out);
      const Status status = real_->reap(wait && held_.empty(), held_);
      if (status.ok() && !held_.empty()) {
        out.push_back(held_.back());
        held_.pop_back();
        --in_flight_;
        reaped_ = true;
      }
      return status;
    }

  private:
    Status reap_all(std::vector<aio::Completion>& out) {
      while (in_flight_ > 0) {
        const std::size_t before = out.size();
        const Status status = real_->reap(true, out);
        in_flight_ -= out.size() - before;
        if (!status.ok()) return status;
      }
      return {};
    }

    WatchedOs& os_;
    std::unique_ptr<aio::Queue> real_;
    std::vector<aio::Completion> held_;
    std::size_t in_flight_ = 0;
    std::size_t batch_ = 0;
    bool reaped_ = false;
  };

  // Tests name their failures by errno on every system, so aio::status_of cannot serve.
  static Status failure(int code, const char* call) {
    using enum aio::Cause;
    static const std::map<int, aio::Cause> causes{
        {ENOENT, not_found},       {EEXIST, exists},      {ENOSPC, no_space},
        {EACCES, permission},      {EPERM, permission},   {EROFS, permission},
        {EMFILE, too_many_files},  {ENOSYS, unsupported}, {ENOLCK, unsupported},
        {EOPNOTSUPP, unsupported}, {EXDEV, unsupported},  {EINVAL, invalid},
        {EINTR, transient},        {EAGAIN, transient}};
    return {causes.contains(code) ? causes.at(code) : other, code, call};
  }

  template <class Call> Status unless(const char* method, const Call& call) {
    std::unique_lock lock(mutex_);
    const int code = refusals_[method];
    lock.unlock();
    return code == 0 ? call() : failure(code, method);
  }

  void note_created(const Path& path) {
    const std::lock_guard lock(mutex_);
    seen_.created.push_back(path);
  }

  const std::shared_ptr<aio::Os> real_ = aio::native_os();
  std::mutex mutex_;
  std::map<std::string, int> refusals_;
  Seen seen_;
};

} // namespace dscheckpoint::testing
