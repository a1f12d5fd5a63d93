// The seam: every effect on the file system passes through Os and Queue.
//
// An implementation makes one call and reports its raw result. It never retries, resumes or
// throws; File and Channel do that, once, for all of them. Tests wrap or replace it.
#pragma once

#include "dscheckpoint/options.hpp"

#include <chrono>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

namespace dscheckpoint::aio {

using Path = std::filesystem::path;
using Handle = std::intptr_t;

// What the portable code needs to know about an OS code.
enum class Cause {
  none,
  not_found,
  exists,
  no_space,
  permission,
  too_many_files,
  unsupported, // this file system or kernel does not offer the call
  invalid,     // EINVAL, which is also how direct I/O and rename flags are refused
  transient,   // nothing happened, and the same call may work: EINTR, EAGAIN, a sharing violation
  stale,       // another machine has replaced or removed the file: ESTALE
  locked,      // try_lock only: somebody else holds the lock
  other,
};

struct [[nodiscard]] Status {
  Cause cause = Cause::none;
  int code = 0;          // errno, or the Win32 error
  const char* call = ""; // "fsync", "WriteFile"

  [[nodiscard]] bool ok() const { return cause == Cause::none; }
  [[nodiscard]] bool refused() const {
    return cause == Cause::unsupported || cause == Cause::invalid;
  }
};

// The Status of a native OS code, and the OS's own words for that code.
Status status_of(int code, const char* call);
std::string code_text(int code);

enum class Access {
  read,
  create, // read and write a new file; Cause::exists if the name is taken
  update, // read and write an existing file
};

enum class FileType { regular, directory, link, other };

struct FileStatus {
  FileType type = FileType::other;
  std::uint64_t size_bytes = 0;
  std::int64_t modified_ns = 0;
  std::int64_t changed_ns = 0; // also moves when the modification time is set back
  std::uint64_t device = 0;
  std::uint64_t inode = 0;
  bool world_readable = true; // by the bits of its mode

  bool operator==(const FileStatus&) const = default;
};

// Whom a new file or folder may admit at most. The umask or a default ACL can narrow it further.
enum class Sharing { owner, group };

// One entry of a POSIX access control list, as Linux stores it.
struct AclEntry {
  static constexpr std::uint16_t owning_user = 0x01;
  static constexpr std::uint16_t user = 0x02;
  static constexpr std::uint16_t owning_group = 0x04;
  static constexpr std::uint16_t group = 0x08;
  static constexpr std::uint16_t others = 0x20;

  std::uint16_t tag = 0;
  std::uint16_t rights = 0;      // the bits rwx
  std::uint32_t id = UINT32_MAX; // of a `user` or a `group`

  bool operator==(const AclEntry&) const = default;
};

// The defaults are those of a system without modes, where anybody may read a file.
struct Permissions {
  std::uint32_t owner = 0;
  std::uint32_t group = 0;
  std::uint32_t mode = 0777;
  std::vector<AclEntry> acl; // empty if the mode says it all

  bool operator==(const Permissions&) const = default;
};

struct VolumeStatus {
  std::uint64_t free_bytes = 0;
  bool in_memory = false;     // writes cost CPU time and never wait for a device
  bool serial_writes = false; // a file takes one write at a time, so several files go faster
  // A FUSE mount. It may take writes only in order, and give up on a file after any other.
  bool user_space = false;
};

enum class Advice { drop_cache, start_writeback };

enum class Direction { read, write };

struct Operation {
  Direction direction = Direction::read;
  Handle handle = -1;
  std::uint64_t offset = 0;
  std::byte* data = nullptr;
  std::uint32_t size_bytes = 0;
  std::uint32_t tag = 0; // below the queue's depth, and unique among the operations in flight
};

struct Completion {
  std::uint32_t tag = 0;
  Status status;
  std::uint32_t bytes_done = 0; // may be short; 0 for a read at the end of the file
};

// Transfers in flight. One thread makes, uses and destroys a queue. The destructor returns only
// when the OS has stopped using every buffer.
class Queue {
public:
  virtual ~Queue() = default;
  virtual void push(const Operation& operation) = 0;
  // Starts what was pushed. What a failure leaves unstarted stays pushed.
  virtual Status submit() = 0;
  // Appends finished operations, in any order. With `wait`, submits and blocks until there is one
  // or a signal arrives.
  virtual Status reap(bool wait, std::vector<Completion>& out) = 0;
};

// Safe to call from any thread.
class Os {
public:
  virtual ~Os() = default;

  [[nodiscard]] virtual Backend preferred_backend() const = 0;
  virtual Status make_queue(Backend backend, unsigned depth, std::unique_ptr<Queue>& out) = 0;

  // With `direct`, asks to bypass the page cache. A refusal of just that leaves an open, buffered
  // file and its reason in `direct_status`.
  virtual Status open(const Path& path, Access access, bool direct, Handle& out,
                      Status& direct_status) = 0;
  virtual Status leave_direct(Handle handle) = 0;
  virtual Completion transfer(const Operation& operation) = 0;          // blocks
  virtual Status allocate(Handle handle, std::uint64_t size_bytes) = 0; // also grows the size
  virtual Status resize(Handle handle, std::uint64_t size_bytes) = 0;
  virtual Status advise(Handle handle, Advice advice, std::uint64_t offset,
                        std::uint64_t size_bytes) = 0;
  virtual Status try_lock(Handle handle) = 0; // exclusive and advisory, until the handle closes
  // Fails only if try_lock() holds it, where the system can, so that two who test do not meet.
  virtual Status test_lock(Handle handle) { return try_lock(handle); }
  virtual Status status(Handle handle, FileStatus& out) = 0;
  // Whether most of a file of this size is in the page cache. Only speed depends on the answer.
  virtual bool is_cached(Handle /*handle*/, std::uint64_t /*size_bytes*/) { return false; }
  virtual Status sync(Handle handle) = 0;
  // Does what a close would for the data, which on a network mount is to send it and report late
  // errors, but keeps the handle and its lock.
  virtual Status flush(Handle /*handle*/) { return {}; }
  virtual Status close(Handle handle) = 0; // the handle is gone whatever the result

  virtual Status status(const Path& path, bool follow_link, FileStatus& out) = 0;
  virtual Status volume_status(const Path& path, VolumeStatus& out) = 0;
  virtual Status list(const Path& directory, std::vector<std::string>& names) = 0;
  virtual Status make_directory(const Path& path) = 0;
  virtual Status rename(const Path& from, const Path& to, bool replace) = 0;
  // Swaps two names atomically. Few file systems can.
  virtual Status exchange(const Path& /*one*/, const Path& /*other*/) {
    return {Cause::unsupported, 0, "exchange"};
  }
  virtual Status link(const Path& from, const Path& to) = 0;
  // What a symbolic link names. A relative result starts in the link's folder.
  virtual Status read_link(const Path& /*path*/, Path& /*out*/) {
    return {Cause::unsupported, 0, "readlink"};
  }
  virtual Status remove(const Path& path) = 0;
  virtual Status remove_directory(const Path& path) = 0; // only an empty one
  virtual Status sync_directory(const Path& path) = 0;

  // Permissions. The defaults serve a system that has no POSIX modes.
  virtual Status create_limited(const Path& path, Sharing /*sharing*/, bool direct, Handle& out,
                                Status& direct_status) {
    return open(path, Access::create, direct, out, direct_status);
  }
  virtual Status make_limited_directory(const Path& path, Sharing /*sharing*/) {
    return make_directory(path);
  }
  virtual Status permissions(const Path& /*path*/, Permissions& out) { // follows links
    out = {};
    return {};
  }
  // The absolute path without links, where the folders on the way have permissions; else empty.
  virtual Status real_path(const Path& /*path*/, Path& out) {
    out.clear();
    return {};
  }
  virtual Status set_owner(Handle /*handle*/, std::uint32_t /*owner*/, std::uint32_t /*group*/) {
    return {};
  }
  // Sets the mode, and the ACL unless that is empty.
  virtual Status set_mode(Handle /*handle*/, const Permissions& /*permissions*/) { return {}; }

  virtual void pause(std::chrono::milliseconds duration); // before a retry
};

std::shared_ptr<Os> native_os();

// The `threads` backend: a queue served by threads that call os.transfer().
std::unique_ptr<Queue> make_thread_queue(Os& os, unsigned depth);

} // namespace dscheckpoint::aio
