// An open file on Windows. A Handle of the seam is the address of one.
#pragma once

#include "aio/os/windows/win32.hpp"

#include <atomic>
#include <mutex>

namespace dscheckpoint::aio::win32 {

// Caching is fixed when a HANDLE is opened, so a file that changes its mind gets a second one.
// Both are overlapped, and both stay open until close(), as transfers may be in flight.
class OpenFile {
public:
  static Status open(const Path& path, Access access, bool direct, Handle& out,
                     Status& direct_status);
  static OpenFile& of(Handle handle) {
    return *reinterpret_cast<OpenFile*>(handle); // NOLINT(*-int-to-ptr)
  }

  [[nodiscard]] HANDLE first() const { return sides_[0].handle.get(); }
  // The HANDLE for a queued transfer, whose completion will go to `port`.
  Status join(const Operation& operation, HANDLE port, HANDLE& out);
  Completion transfer(const Operation& operation);

  Status leave_direct();
  Status read_past_cache(); // from now on
  Status try_lock();
  Status sync();
  Status close();

private:
  struct Side {
    Owned handle;
    HANDLE port = nullptr;
  };

  Status open_second_side();
  Side& side(bool direct) { return sides_[direct == opened_direct_ ? 0 : 1]; }
  [[nodiscard]] bool wants_direct(const Operation& operation) const;
  Completion read_in_whole_pages(const Operation& operation);

  DWORD access_ = 0;
  bool opened_direct_ = false;
  std::atomic<bool> direct_{false};
  std::atomic<bool> reads_direct_{false};
  std::mutex mutex_; // for opening the second side, joining a port, and the lock
  Side sides_[2];
  bool locked_ = false;
};

// Calls ReadFile or WriteFile. Returns false, with the thread's last error set, if it failed at
// once; else the result will be in `overlapped`.
bool start_transfer(HANDLE handle, const Operation& operation, OVERLAPPED& overlapped);
// The results of a transfer that failed at once, and of one that was started.
Completion failed_transfer(const Operation& operation);
Completion finished_transfer(HANDLE handle, const Operation& operation, OVERLAPPED& overlapped,
                             bool wait);

} // namespace dscheckpoint::aio::win32
