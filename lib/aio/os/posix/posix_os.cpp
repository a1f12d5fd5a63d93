// The seam on Linux.
#include "aio/os.hpp"
#include "aio/os/linux/uring_queue.hpp"
#include "aio/system.hpp"
#include "base/numbers.hpp"
#include "dscheckpoint/limits.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace dscheckpoint::aio {
namespace {

Cause cause_of(int code) {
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

Status checked(long result, const char* call) {
  return result < 0 ? status_of(errno, call) : Status{};
}

int fd(Handle handle) { return static_cast<int>(handle); }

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
  out = {.type = type_of(native.st_mode),
         .size_bytes = static_cast<std::uint64_t>(native.st_size),
         .modified_ns = nanoseconds(native.st_mtim),
         .changed_ns = nanoseconds(native.st_ctim),
         .device = native.st_dev,
         .inode = native.st_ino};
  return {};
}

// Whether direct transfers in whole pages suit the file. Without an answer, assume that they do.
bool takes_direct_pages([[maybe_unused]] int file) {
#ifdef STATX_DIOALIGN
  struct statx about {};
  if (::statx(file, "", AT_EMPTY_PATH, STATX_DIOALIGN, &about) == 0 &&
      (about.stx_mask & STATX_DIOALIGN) != 0) {
    return about.stx_dio_offset_align != 0 && about.stx_dio_offset_align <= limits::page_bytes &&
           about.stx_dio_mem_align <= limits::page_bytes;
  }
#endif
  return true;
}

// Older C libraries lack renameat2() and the names of its flags.
Status rename_with_flag(const Path& from, const Path& to, unsigned flag) {
  return checked(::syscall(SYS_renameat2, AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), flag),
                 "rename");
}

Status lock_file(Handle handle, int mode) {
  Status status = checked(::flock(fd(handle), mode | LOCK_NB), "flock");
  if (status.code == EWOULDBLOCK) status.cause = Cause::locked;
  return status;
}

class PosixOs final : public Os {
public:
  [[nodiscard]] Backend preferred_backend() const override { return Backend::uring; }

  Status make_queue(Backend backend, unsigned depth, std::unique_ptr<Queue>& out) override {
    if (backend == Backend::uring) return make_uring_queue(depth, out);
    if (backend != Backend::threads) return status_of(ENOSYS, "select a backend");
    out = make_thread_queue(*this, depth);
    return {};
  }

  Status open(const Path& path, Access access, bool direct, Handle& out,
              Status& direct_status) override {
    // O_NONBLOCK keeps a FIFO in a file's place from hanging the open. F_SETFL clears it again.
    int flags = O_CLOEXEC | O_NOCTTY | O_NONBLOCK | (access == Access::read ? O_RDONLY : O_RDWR);
    if (access == Access::create) flags |= O_CREAT | O_EXCL;
    const int file = ::open(path.c_str(), flags, 0666);
    if (file < 0) return status_of(errno, "open");
    // Direct I/O is set afterwards, as a refused open(O_DIRECT) would still create the file.
    if (direct) {
      direct_status = takes_direct_pages(file) ? checked(::fcntl(file, F_SETFL, O_DIRECT), "fcntl")
                                               : status_of(EINVAL, "statx");
    }
    const Status status = direct && direct_status.ok() ? Status{} : leave_direct(file);
    if (status.ok()) {
      out = file;
    } else {
      ::close(file);
    }
    return status;
  }

  Status leave_direct(Handle handle) override {
    return checked(::fcntl(fd(handle), F_SETFL, 0), "fcntl");
  }

  Completion transfer(const Operation& operation) override {
    const bool reading = operation.direction == Direction::read;
    const char* call = reading ? "read" : "write";
    const int file = fd(operation.handle);
    const auto offset = static_cast<off_t>(operation.offset);
    const ssize_t done = reading ? ::pread(file, operation.data, operation.size_bytes, offset)
                                 : ::pwrite(file, operation.data, operation.size_bytes, offset);
    if (done < 0) return {operation.tag, status_of(errno, call)};
    return {operation.tag, {.call = call}, static_cast<std::uint32_t>(done)};
  }

  Status allocate(Handle handle, std::uint64_t size_bytes) override {
    return checked(::fallocate(fd(handle), 0, 0, static_cast<off_t>(size_bytes)), "fallocate");
  }

  Status resize(Handle handle, std::uint64_t size_bytes) override {
    return checked(::ftruncate(fd(handle), static_cast<off_t>(size_bytes)), "ftruncate");
  }

  Status advise(Handle handle, Advice advice, std::uint64_t offset,
                std::uint64_t size_bytes) override {
    const auto start = static_cast<off_t>(offset);
    const auto size = static_cast<off_t>(size_bytes);
    if (advice == Advice::drop_cache) {
      return status_of(::posix_fadvise(fd(handle), start, size, POSIX_FADV_DONTNEED), "fadvise");
    }
    // Without a WAIT flag this leaves write errors for fsync to report.
    return checked(::sync_file_range(fd(handle), start, size, SYNC_FILE_RANGE_WRITE),
                   "sync_file_range");
  }

  Status try_lock(Handle handle) override { return lock_file(handle, LOCK_EX); }
  Status test_lock(Handle handle) override { return lock_file(handle, LOCK_SH); }

  Status status(Handle handle, FileStatus& out) override {
    struct stat native {};
    return converted(::fstat(fd(handle), &native), native, out);
  }

  // To a process that may not write to the file, mincore() says that every page is there, even one
  // past the end. It is then taken for not cached.
  bool is_cached(Handle handle, std::uint64_t size_bytes) override {
    constexpr std::uint64_t samples = 32;
    const std::uint64_t page_bytes = os_page_bytes();
    const std::uint64_t pages = divide_up(size_bytes, page_bytes);
    constexpr std::uint64_t margin_bytes = std::uint64_t{1} << 30; // more than any folio
    const std::uint64_t mapped_bytes = pages * page_bytes + margin_bytes;
    void* start = ::mmap(nullptr, mapped_bytes, PROT_READ, MAP_SHARED, fd(handle), 0);
    if (start == MAP_FAILED) return false;
    const auto has = [&](std::uint64_t page) {
      unsigned char state = 0;
      return ::mincore(static_cast<char*>(start) + page * page_bytes, 1, &state) == 0 &&
             (state & 1U) != 0;
    };
    std::uint64_t found = 0;
    for (std::uint64_t i = 0; i < samples; ++i) found += has(i * pages / samples) ? 1 : 0;
    const bool cached = 4 * found >= 3 * samples && !has(mapped_bytes / page_bytes - 1);
    ::munmap(start, mapped_bytes);
    return cached;
  }

  Status sync(Handle handle) override { return checked(::fsync(fd(handle)), "fsync"); }
  Status flush(Handle handle) override {
    const int duplicate = ::fcntl(fd(handle), F_DUPFD_CLOEXEC, 0);
    return duplicate < 0 ? status_of(errno, "fcntl") : close(duplicate);
  }
  Status close(Handle handle) override { return checked(::close(fd(handle)), "close"); }

  Status status(const Path& path, bool follow_link, FileStatus& out) override {
    struct stat native {};
    const int flags = follow_link ? 0 : AT_SYMLINK_NOFOLLOW;
    return converted(::fstatat(AT_FDCWD, path.c_str(), &native, flags), native, out);
  }

  Status volume_status(const Path& path, VolumeStatus& out) override {
    struct statfs native {};
    if (::statfs(path.c_str(), &native) < 0) return status_of(errno, "statfs");
    constexpr long fuse_magic = 0x65735546; // older headers lack it
    const bool in_memory = native.f_type == TMPFS_MAGIC || native.f_type == RAMFS_MAGIC;
    out = {native.f_bavail * static_cast<std::uint64_t>(native.f_frsize), in_memory, in_memory,
           native.f_type == fuse_magic};
    return {};
  }

  Status list(const Path& directory, std::vector<std::string>& names) override {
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

  Status make_directory(const Path& path) override {
    return checked(::mkdir(path.c_str(), 0777), "mkdir");
  }

  Status rename(const Path& from, const Path& to, bool replace) override {
    if (replace) return checked(::rename(from.c_str(), to.c_str()), "rename");
    constexpr unsigned no_replace = 1;
    return rename_with_flag(from, to, no_replace);
  }

  Status exchange(const Path& one, const Path& other) override {
    constexpr unsigned swap_names = 2;
    return rename_with_flag(one, other, swap_names);
  }

  Status link(const Path& from, const Path& to) override {
    return checked(::linkat(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), AT_SYMLINK_FOLLOW),
                   "link");
  }

  Status remove(const Path& path) override { return checked(::unlink(path.c_str()), "unlink"); }

  Status remove_directory(const Path& path) override {
    return checked(::rmdir(path.c_str()), "rmdir");
  }

  Status sync_directory(const Path& path) override {
    const int directory = ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (directory < 0) return status_of(errno, "open");
    const Status synced = sync(directory);
    const Status closed = close(directory);
    return synced.ok() ? closed : synced;
  }
};

} // namespace

Status status_of(int code, const char* call) { return {cause_of(code), code, call}; }

std::string code_text(int code) { return std::generic_category().message(code); }

std::shared_ptr<Os> native_os() { return std::make_shared<PosixOs>(); }

} // namespace dscheckpoint::aio
