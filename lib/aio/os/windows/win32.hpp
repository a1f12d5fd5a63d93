// What the files of the Windows backend share.
// Direct I/O is FILE_FLAG_NO_BUFFERING. Files and folders are synced with FlushFileBuffers. A
// rename uses POSIX semantics (FileRenameInfoEx), or else MoveFileExW.
#pragma once

#include "aio/os.hpp"

#ifndef NOMINMAX
#define NOMINMAX
#endif
#ifndef WIN32_LEAN_AND_MEAN
#define WIN32_LEAN_AND_MEAN
#endif
#include <windows.h>

#include <string_view>
#include <utility>

namespace dscheckpoint::aio::win32 {

// The Status of the call that has just failed on this thread. Never a success.
Status last_error(const char* call);
inline Status checked(BOOL result, const char* call) {
  return result != FALSE ? Status{} : last_error(call);
}

// UTF-8 to UTF-16 and back. What is not valid becomes U+FFFD.
std::wstring widen(std::string_view value);
std::string narrow(std::wstring_view value);

// The absolute \\?\ form of `path`, which has no limit of 260 characters.
std::wstring native_path(const Path& path);

// Owns a HANDLE. The destructor closes without checking.
class Owned {
public:
  Owned() = default;
  explicit Owned(HANDLE handle) : handle_(handle == INVALID_HANDLE_VALUE ? nullptr : handle) {}
  Owned(Owned&& other) noexcept { std::swap(handle_, other.handle_); }
  Owned& operator=(Owned&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Owned() { static_cast<void>(close()); }

  explicit operator bool() const { return handle_ != nullptr; }
  [[nodiscard]] HANDLE get() const { return handle_; }
  Status close() {
    if (handle_ == nullptr) return {};
    return checked(::CloseHandle(std::exchange(handle_, nullptr)), "CloseHandle");
  }

private:
  HANDLE handle_ = nullptr;
};

// So that no handle of ours keeps anybody from reading, renaming or removing a file.
constexpr DWORD share_all = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;

Status open_path(const Path& path, DWORD access, DWORD disposition, DWORD flags, Owned& out);
Status handle_status(HANDLE handle, FileStatus& out);

} // namespace dscheckpoint::aio::win32
