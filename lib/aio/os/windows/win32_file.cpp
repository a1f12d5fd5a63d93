#include "aio/os/windows/win32_file.hpp"

#include "aio/system.hpp"
#include "base/numbers.hpp"

#include <algorithm>
#include <cstring>

namespace dscheckpoint::aio::win32 {
namespace {

// A Windows lock also stops reads and writes, so ours covers one byte that no file reaches.
constexpr std::uint64_t lock_offset = std::uint64_t{1} << 62;

const char* call_of(const Operation& operation) {
  return operation.direction == Direction::read ? "ReadFile" : "WriteFile";
}

void set_offset(OVERLAPPED& overlapped, std::uint64_t offset) {
  overlapped.Offset = static_cast<DWORD>(offset);
  overlapped.OffsetHigh = static_cast<DWORD>(offset >> 32U);
}

DWORD flags_for(bool direct) {
  return FILE_FLAG_OVERLAPPED | (direct ? FILE_FLAG_NO_BUFFERING : 0);
}

bool is_in_whole_pages(const Operation& operation) {
  const auto address = reinterpret_cast<std::uintptr_t>(operation.data);
  return (address | operation.offset | operation.size_bytes) % limits::page_bytes == 0;
}

// An OVERLAPPED to wait on. The low bit of its event keeps the completion from going to a port.
struct Awaited {
  Status prepare() {
    event = Owned(::CreateEventW(nullptr, TRUE, FALSE, nullptr));
    if (!event) return last_error("CreateEventW");
    overlapped.hEvent = reinterpret_cast<HANDLE>(reinterpret_cast<ULONG_PTR>(event.get()) | 1U);
    return {};
  }

  Owned event;
  OVERLAPPED overlapped{};
};

Completion transfer_now(HANDLE handle, const Operation& operation) {
  Awaited awaited;
  if (const Status status = awaited.prepare(); !status.ok()) return {operation.tag, status};
  if (!start_transfer(handle, operation, awaited.overlapped)) return failed_transfer(operation);
  return finished_transfer(handle, operation, awaited.overlapped, true);
}

// Win32 says "access denied" of a file that is removed but still open somewhere.
bool is_being_removed() {
  constexpr LONG status_delete_pending = static_cast<LONG>(0xC0000056);
  using LastStatus = LONG(WINAPI*)();
  static const auto last_status = reinterpret_cast<LastStatus>(reinterpret_cast<void (*)()>(
      ::GetProcAddress(::GetModuleHandleW(L"ntdll.dll"), "RtlGetLastNtStatus")));
  return last_status != nullptr && last_status() == status_delete_pending;
}

} // namespace

Status open_path(const Path& path, DWORD access, DWORD disposition, DWORD flags, Owned& out) {
  const std::wstring name = native_path(path);
  HANDLE handle =
      ::CreateFileW(name.c_str(), access, share_all, nullptr, disposition, flags, nullptr);
  if (handle != INVALID_HANDLE_VALUE) {
    out = Owned(handle);
    return {};
  }
  Status status = last_error("CreateFileW");
  if (status.code == ERROR_ACCESS_DENIED && is_being_removed()) {
    status = status_of(ERROR_DELETE_PENDING, status.call);
  }
  if (status.code == ERROR_DELETE_PENDING && disposition == CREATE_NEW) {
    status.cause = Cause::transient;
  }
  return status;
}

bool start_transfer(HANDLE handle, const Operation& operation, OVERLAPPED& overlapped) {
  set_offset(overlapped, operation.offset);
  const BOOL done =
      operation.direction == Direction::read
          ? ::ReadFile(handle, operation.data, operation.size_bytes, nullptr, &overlapped)
          : ::WriteFile(handle, operation.data, operation.size_bytes, nullptr, &overlapped);
  return done != FALSE || ::GetLastError() == ERROR_IO_PENDING;
}

Completion failed_transfer(const Operation& operation) {
  const Status status = last_error(call_of(operation));
  const bool at_end = operation.direction == Direction::read && status.code == ERROR_HANDLE_EOF;
  return {operation.tag, at_end ? Status{.call = status.call} : status};
}

Completion finished_transfer(HANDLE handle, const Operation& operation, OVERLAPPED& overlapped,
                             bool wait) {
  DWORD done = 0;
  if (::GetOverlappedResult(handle, &overlapped, &done, wait ? TRUE : FALSE) != FALSE) {
    return {operation.tag, {.call = call_of(operation)}, static_cast<std::uint32_t>(done)};
  }
  const Completion failure = failed_transfer(operation);
  // If it was the wait that failed, the OS still has the buffer.
  for (; !HasOverlappedIoCompleted(&overlapped); ::Sleep(1)) ::CancelIoEx(handle, &overlapped);
  return failure;
}

Status OpenFile::open(const Path& path, Access access, bool direct, Handle& out,
                      Status& direct_status) {
  auto file = std::make_unique<OpenFile>();
  file->access_ = access == Access::read ? GENERIC_READ : GENERIC_READ | GENERIC_WRITE;
  const auto open_as = [&](bool unbuffered) {
    // A folder opens for reading too, so that the caller can say what it found.
    const DWORD folders = access == Access::read ? FILE_FLAG_BACKUP_SEMANTICS : 0;
    file->direct_ = file->opened_direct_ = unbuffered;
    return open_path(path, file->access_, access == Access::create ? CREATE_NEW : OPEN_EXISTING,
                     flags_for(unbuffered) | folders, file->sides_[0].handle);
  };
  Status status = open_as(direct);
  if (direct) direct_status = status.refused() ? status : Status{};
  if (direct && status.refused()) status = open_as(false);
  if (status.ok()) out = reinterpret_cast<Handle>(file.release());
  // Creating a file in a folder's place is denied, where other systems say that the name is taken.
  if (access == Access::create && status.code == ERROR_ACCESS_DENIED &&
      ::GetFileAttributesW(native_path(path).c_str()) != INVALID_FILE_ATTRIBUTES) {
    return status_of(ERROR_ALREADY_EXISTS, status.call);
  }
  return status;
}

Status OpenFile::open_second_side() {
  const std::lock_guard lock(mutex_);
  if (sides_[1].handle) return {};
  HANDLE handle = ::ReOpenFile(first(), access_, share_all, flags_for(!opened_direct_));
  if (handle == INVALID_HANDLE_VALUE) return last_error("ReOpenFile");
  sides_[1].handle = Owned(handle);
  return {};
}

Status OpenFile::leave_direct() {
  const Status status = opened_direct_ ? open_second_side() : Status{};
  if (status.ok()) direct_ = reads_direct_ = false;
  return status;
}

// Windows cannot drop one file's pages from its cache, but an unbuffered read goes past them.
Status OpenFile::read_past_cache() {
  if (direct_) return {};
  if (opened_direct_) return status_of(ERROR_NOT_SUPPORTED, "ReadFile"); // it has refused before
  Status status = open_second_side();
  // Some volumes refuse only the first transfer, and a buffered file has no way back from that.
  std::byte sample{};
  if (status.ok()) status = read_in_whole_pages({.data = &sample, .size_bytes = 1}).status;
  reads_direct_ = status.ok();
  return status;
}

bool OpenFile::wants_direct(const Operation& operation) const {
  return direct_ || (reads_direct_ && operation.direction == Direction::read);
}

Status OpenFile::join(const Operation& operation, HANDLE port, HANDLE& out) {
  Side& chosen = side(direct_ || (wants_direct(operation) && is_in_whole_pages(operation)));
  const std::lock_guard lock(mutex_);
  out = chosen.handle.get();
  if (chosen.port == port) return {};
  if (::CreateIoCompletionPort(out, port, 0, 0) == nullptr) {
    return last_error("CreateIoCompletionPort");
  }
  chosen.port = port;
  return {};
}

Completion OpenFile::transfer(const Operation& operation) {
  const bool direct = wants_direct(operation);
  if (direct && !opened_direct_ && !is_in_whole_pages(operation)) {
    return read_in_whole_pages(operation);
  }
  return transfer_now(side(direct).handle.get(), operation);
}

Completion OpenFile::read_in_whole_pages(const Operation& operation) {
  Operation pages = operation;
  pages.offset = round_down(operation.offset);
  const auto lead = static_cast<std::uint32_t>(operation.offset - pages.offset);
  pages.size_bytes = static_cast<std::uint32_t>(round_up(lead + operation.size_bytes));
  pages.data = map_pages(pages.size_bytes);
  if (pages.data == nullptr) return {operation.tag, last_error("VirtualAlloc")};
  Completion result = transfer_now(side(true).handle.get(), pages);
  result.bytes_done = std::min(std::max(result.bytes_done, lead) - lead, operation.size_bytes);
  std::memcpy(operation.data, pages.data + lead, result.bytes_done);
  unmap_pages(pages.data, pages.size_bytes);
  return result;
}

Status OpenFile::try_lock() {
  const std::lock_guard lock(mutex_);
  if (locked_) return {};
  Awaited awaited;
  if (const Status status = awaited.prepare(); !status.ok()) return status;
  set_offset(awaited.overlapped, lock_offset);
  BOOL taken = ::LockFileEx(first(), LOCKFILE_EXCLUSIVE_LOCK | LOCKFILE_FAIL_IMMEDIATELY, 0, 1, 0,
                            &awaited.overlapped);
  if (DWORD unused = 0; taken == FALSE && ::GetLastError() == ERROR_IO_PENDING) {
    taken = ::GetOverlappedResult(first(), &awaited.overlapped, &unused, TRUE);
  }
  Status status = checked(taken, "LockFileEx");
  if (status.code == ERROR_LOCK_VIOLATION) status.cause = Cause::locked;
  locked_ = status.ok();
  return status;
}

Status OpenFile::sync() {
  if ((access_ & GENERIC_WRITE) != 0) {
    return checked(::FlushFileBuffers(side(direct_).handle.get()), "FlushFileBuffers");
  }
  Owned writable(::ReOpenFile(first(), GENERIC_WRITE, share_all, 0)); // only such a one may flush
  if (!writable) return last_error("ReOpenFile");
  const Status flushed = checked(::FlushFileBuffers(writable.get()), "FlushFileBuffers");
  const Status closed = writable.close();
  return flushed.ok() ? closed : flushed;
}

Status OpenFile::close() {
  // Closing releases the lock too, but is not promised to do so at once.
  if (OVERLAPPED where{}; locked_) {
    set_offset(where, lock_offset);
    ::UnlockFileEx(first(), 0, 1, 0, &where);
  }
  const Status second = sides_[1].handle.close();
  const Status status = sides_[0].handle.close();
  return status.ok() ? second : status;
}

} // namespace dscheckpoint::aio::win32
