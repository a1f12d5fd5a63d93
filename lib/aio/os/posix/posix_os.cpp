#include "aio/os/posix/posix_os.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <climits>
#include <cstdlib>
#include <system_error>

namespace dscheckpoint::aio {
namespace {

Cause cause_of(int code) {
  if (code == ENOTSUP) return Cause::unsupported; // on Linux it is EOPNOTSUPP
  switch (code) {
  case 0: return Cause::none;
  case ENOENT:
  case ENOTDIR: return Cause::not_found;
  case EEXIST:
  case ENOTEMPTY: return Cause::exists;
  case ENOSPC:
  case EDQUOT:
  case EFBIG: return Cause::no_space;
  case EACCES:
  case EPERM:
  case EROFS: return Cause::permission;
  case EMFILE:
  case ENFILE: return Cause::too_many_files;
  case ENOSYS:
  case ENOLCK:
  case EXDEV:
  case ESPIPE:
  case EOPNOTSUPP: return Cause::unsupported;
  case EINVAL: return Cause::invalid;
  case ESTALE: return Cause::stale;
  case EINTR:
  case EAGAIN: return Cause::transient;
  default: return Cause::other;
  }
}

FileType type_of(mode_t mode) {
  if (S_ISREG(mode)) return FileType::regular;
  if (S_ISDIR(mode)) return FileType::directory;
  return S_ISLNK(mode) ? FileType::link : FileType::other;
}

Status converted(int result, const struct stat& native, FileStatus& out) {
  if (result < 0) return status_of(errno, "stat");
  // Unsigned, because a file's time can be set to anything and may wrap around here.
  const auto nanoseconds = [](timespec time) {
    return static_cast<std::int64_t>(static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000U +
                                     static_cast<std::uint64_t>(time.tv_nsec));
  };
#ifdef __APPLE__
  const timespec modified = native.st_mtimespec;
  const timespec changed = native.st_ctimespec;
#else
  const timespec modified = native.st_mtim;
  const timespec changed = native.st_ctim;
#endif
  out = {.type = type_of(native.st_mode),
         .size_bytes = static_cast<std::uint64_t>(native.st_size),
         .modified_ns = nanoseconds(modified),
         .changed_ns = nanoseconds(changed),
         .device = static_cast<std::uint64_t>(native.st_dev),
         .inode = native.st_ino,
         .world_readable = (native.st_mode & 044U) == 044U};
  return {};
}

Status lock_file(Handle handle, int mode) {
  Status status = checked(::flock(fd(handle), mode | LOCK_NB), "flock");
  const bool is_held = status.code == EWOULDBLOCK || status.code == EACCES; // the second on SMB
  if (is_held) status.cause = Cause::locked;
  return status;
}

} // namespace

Status PosixOs::open(const Path& path, Access access, bool direct, Handle& out,
                     Status& direct_status) {
  return open_with_mode(path, access, 0666, direct, out, direct_status);
}

Status PosixOs::create_limited(const Path& path, Sharing sharing, bool direct, Handle& out,
                               Status& direct_status) {
  const unsigned mode = sharing == Sharing::group ? 0660 : 0600;
  return open_with_mode(path, Access::create, mode, direct, out, direct_status);
}

Status PosixOs::open_with_mode(const Path& path, Access access, unsigned mode, bool direct,
                               Handle& out, Status& direct_status) {
  // O_NONBLOCK keeps a FIFO in a file's place from hanging the open. Either call below clears it.
  int flags = O_CLOEXEC | O_NOCTTY | O_NONBLOCK | (access == Access::read ? O_RDONLY : O_RDWR);
  if (access == Access::create) flags |= O_CREAT | O_EXCL;
  const int file = ::open(path.c_str(), flags, mode);
  if (file < 0) return status_of(errno, "open");
  // Direct I/O is set afterwards, as a refused open(O_DIRECT) would still create the file.
  if (direct) direct_status = enter_direct(file);
  const Status status = direct && direct_status.ok() ? Status{} : leave_direct(file);
  if (status.ok()) {
    out = file;
  } else {
    ::close(file);
  }
  return status;
}

Completion PosixOs::transfer(const Operation& operation) {
  const bool reading = operation.direction == Direction::read;
  const char* call = reading ? "read" : "write";
  const int file = fd(operation.handle);
  const auto offset = static_cast<off_t>(operation.offset);
  const ssize_t done = reading ? ::pread(file, operation.data, operation.size_bytes, offset)
                               : ::pwrite(file, operation.data, operation.size_bytes, offset);
  if (done < 0) return {operation.tag, status_of(errno, call)};
  return {operation.tag, {.call = call}, static_cast<std::uint32_t>(done)};
}

Status PosixOs::resize(Handle handle, std::uint64_t size_bytes) {
  return checked(::ftruncate(fd(handle), static_cast<off_t>(size_bytes)), "ftruncate");
}

Status PosixOs::try_lock(Handle handle) { return lock_file(handle, LOCK_EX); }
Status PosixOs::test_lock(Handle handle) { return lock_file(handle, LOCK_SH); }

Status PosixOs::status(Handle handle, FileStatus& out) {
  struct stat native {};
  return converted(::fstat(fd(handle), &native), native, out);
}

Status PosixOs::flush(Handle handle) {
  const int duplicate = ::fcntl(fd(handle), F_DUPFD_CLOEXEC, 0);
  return duplicate < 0 ? status_of(errno, "fcntl") : close(duplicate);
}
Status PosixOs::close(Handle handle) { return checked(::close(fd(handle)), "close"); }

Status PosixOs::status(const Path& path, bool follow_link, FileStatus& out) {
  struct stat native {};
  const int flags = follow_link ? 0 : AT_SYMLINK_NOFOLLOW;
  return converted(::fstatat(AT_FDCWD, path.c_str(), &native, flags), native, out);
}

Status PosixOs::list(const Path& directory, std::vector<std::string>& names) {
  const std::unique_ptr<DIR, int (*)(DIR*)> stream(::opendir(directory.c_str()), ::closedir);
  if (!stream) return status_of(errno, "opendir");
  names.clear();
  while (true) {
    errno = 0;
    const dirent* entry = ::readdir(stream.get());
    if (entry == nullptr) return status_of(errno, "readdir");
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
  }
}

Status PosixOs::make_directory(const Path& path) {
  return checked(::mkdir(path.c_str(), 0777), "mkdir");
}

Status PosixOs::make_limited_directory(const Path& path, Sharing sharing) {
  return checked(::mkdir(path.c_str(), sharing == Sharing::group ? 0770 : 0700), "mkdir");
}

Status PosixOs::permissions(const Path& path, Permissions& out) {
  struct stat native {};
  if (::stat(path.c_str(), &native) < 0) return status_of(errno, "stat");
  out = {.owner = native.st_uid, .group = native.st_gid, .mode = native.st_mode & 07777U};
  return {};
}

Status PosixOs::real_path(const Path& path, Path& out) {
  const std::unique_ptr<char, void (*)(void*)> real(::realpath(path.c_str(), nullptr), ::free);
  if (!real) return status_of(errno, "realpath");
  out = real.get();
  return {};
}

Status PosixOs::set_owner(Handle handle, std::uint32_t owner, std::uint32_t group) {
  return checked(::fchown(fd(handle), owner, group), "fchown");
}

Status PosixOs::set_mode(Handle handle, const Permissions& permissions) {
  return checked(::fchmod(fd(handle), static_cast<mode_t>(permissions.mode)), "fchmod");
}

Status PosixOs::link(const Path& from, const Path& to) {
  return checked(::linkat(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), AT_SYMLINK_FOLLOW), "link");
}

Status PosixOs::read_link(const Path& path, Path& out) {
  std::string target(PATH_MAX, '\0');
  const ssize_t size = ::readlink(path.c_str(), target.data(), target.size());
  if (size < 0) return status_of(errno, "readlink");
  if (size == PATH_MAX) return status_of(ENAMETOOLONG, "readlink");
  out = target.substr(0, static_cast<std::size_t>(size));
  return {};
}

Status PosixOs::remove(const Path& path) { return checked(::unlink(path.c_str()), "unlink"); }

Status PosixOs::remove_directory(const Path& path) {
  return checked(::rmdir(path.c_str()), "rmdir");
}

Status PosixOs::sync_directory(const Path& path) {
  const int directory = ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (directory < 0) return status_of(errno, "open");
  const Status synced = sync(directory);
  const Status closed = close(directory);
  return synced.ok() ? closed : synced;
}

Status status_of(int code, const char* call) { return {cause_of(code), code, call}; }

std::string code_text(int code) { return std::generic_category().message(code); }

} // namespace dscheckpoint::aio
