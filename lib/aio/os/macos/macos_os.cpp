// The seam on macOS.
#include "aio/os/posix/posix_os.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <unistd.h>

#include <cstdio>

namespace dscheckpoint::aio {
namespace {

Status set_uncached(Handle handle, bool uncached) {
  const Status blocking = checked(::fcntl(fd(handle), F_SETFL, 0), "fcntl");
  if (!blocking.ok()) return blocking;
  return checked(::fcntl(fd(handle), F_NOCACHE, uncached ? 1 : 0), "fcntl");
}

class MacOs final : public PosixOs {
public:
  [[nodiscard]] Backend preferred_backend() const override { return Backend::threads; }

  Status make_queue(Backend backend, unsigned depth, std::unique_ptr<Queue>& out) override {
    if (backend != Backend::threads) return status_of(ENOSYS, "select a backend");
    out = make_thread_queue(*this, depth);
    return {};
  }

  // F_NOCACHE keeps new pages out of the cache, but a read would still be served from old ones.
  Status enter_direct(Handle handle) override {
    const Status dropped = drop_cache(handle);
    return dropped.ok() ? set_uncached(handle, true) : dropped;
  }

  Status leave_direct(Handle handle) override {
    const Status left = set_uncached(handle, false);
    // What is no file on a disk has no such flag, and its type is judged by the caller.
    return left.refused() || left.code == EBADF ? Status{} : left;
  }

  Status allocate(Handle handle, std::uint64_t size_bytes) override {
    FileStatus before;
    if (const Status known = status(handle, before); !known.ok()) return known;
    if (size_bytes <= before.size_bytes) return {};
    fstore_t wanted{.fst_flags = F_ALLOCATEALL,
                    .fst_posmode = F_PEOFPOSMODE,
                    .fst_length = static_cast<off_t>(size_bytes - before.size_bytes)};
    const Status reserved = checked(::fcntl(fd(handle), F_PREALLOCATE, &wanted), "F_PREALLOCATE");
    return reserved.ok() ? resize(handle, size_bytes) : reserved;
  }

  Status advise(Handle handle, Advice advice, std::uint64_t /*offset*/,
                std::uint64_t /*size_bytes*/) override {
    return advice == Advice::drop_cache ? drop_cache(handle) : Status{};
  }

  // fsync() leaves the bytes in the drive's cache, from which they may go in any order. So every
  // sync before a commit is a full one too. Some network file systems have only fsync().
  Status sync(Handle handle) override {
    const Status full = checked(::fcntl(fd(handle), F_FULLFSYNC), "F_FULLFSYNC");
    return full.refused() || full.code == ENOTTY ? checked(::fsync(fd(handle)), "fsync") : full;
  }

  Status volume_status(const Path& path, VolumeStatus& out) override {
    struct statfs native {};
    if (::statfs(path.c_str(), &native) < 0) return status_of(errno, "statfs");
    const std::string_view type = native.f_fstypename;
    out = {.free_bytes = native.f_bavail * native.f_bsize,
           .user_space = type.find("fuse") != type.npos};
    return {};
  }

  Status rename(const Path& from, const Path& to, bool replace) override {
    return checked(::renamex_np(from.c_str(), to.c_str(), replace ? 0 : RENAME_EXCL), "rename");
  }

  Status exchange(const Path& one, const Path& other) override {
    return checked(::renamex_np(one.c_str(), other.c_str(), RENAME_SWAP), "rename");
  }

private:
  Status drop_cache(Handle handle) {
    FileStatus file;
    if (const Status known = status(handle, file); !known.ok()) return known;
    if (file.type != FileType::regular || file.size_bytes == 0) return {};
    void* start = ::mmap(nullptr, file.size_bytes, PROT_READ, MAP_SHARED, fd(handle), 0);
    if (start == MAP_FAILED) return status_of(errno, "mmap");
    const Status dropped = checked(::msync(start, file.size_bytes, MS_INVALIDATE), "msync");
    ::munmap(start, file.size_bytes);
    return dropped;
  }
};

} // namespace

std::shared_ptr<Os> native_os() { return std::make_shared<MacOs>(); }

} // namespace dscheckpoint::aio
