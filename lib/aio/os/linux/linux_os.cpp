// The seam on Linux.
#include "aio/os/linux/network_mounts.hpp"
#include "aio/os/linux/uring_queue.hpp"
#include "aio/os/posix/posix_os.hpp"
#include "aio/smb_names.hpp"
#include "aio/system.hpp"
#include "base/numbers.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cstddef>

namespace dscheckpoint::aio {
namespace {

// The parts of `struct statx` that tell about direct I/O. Headers from before Linux 6.1 lack them,
// and a wheel is built with such headers but runs on new kernels.
struct DirectIoStatx {
  static constexpr unsigned request = 0x2000; // STATX_DIOALIGN
  std::uint32_t answered;
  std::array<std::uint32_t, 37> earlier_fields;
  std::uint32_t memory_alignment;
  std::uint32_t offset_alignment;
  std::array<std::uint64_t, 12> later_fields;
};
static_assert(sizeof(DirectIoStatx) == 256);
#ifdef STATX_DIOALIGN
static_assert(DirectIoStatx::request == STATX_DIOALIGN &&
              offsetof(DirectIoStatx, memory_alignment) ==
                  offsetof(struct statx, stx_dio_mem_align));
#endif

// Whether direct transfers in whole pages suit the file. Without an answer, assume that they do.
bool takes_direct_pages(int file) {
  DirectIoStatx about{};
  if (::syscall(SYS_statx, file, "", AT_EMPTY_PATH, DirectIoStatx::request, &about) != 0 ||
      (about.answered & DirectIoStatx::request) == 0) {
    return true;
  }
  return about.offset_alignment != 0 && about.offset_alignment <= limits::page_bytes &&
         about.memory_alignment <= limits::page_bytes;
}

// Older C libraries lack renameat2() and the names of its flags.
Status rename_with_flag(const Path& from, const Path& to, unsigned flag) {
  return checked(::syscall(SYS_renameat2, AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), flag),
                 "rename");
}

// The attribute holds a version of four bytes, and then the entries.
constexpr const char* acl_attribute = "system.posix_acl_access";
constexpr std::uint32_t acl_version = 2;
static_assert(sizeof(AclEntry) == 8 && std::endian::native == std::endian::little);

Status read_acl(const Path& path, std::vector<AclEntry>& out) {
  ssize_t size = ::getxattr(path.c_str(), acl_attribute, nullptr, 0);
  std::string bytes(size > 0 ? static_cast<std::size_t>(size) : 0, '\0');
  if (size > 0) size = ::getxattr(path.c_str(), acl_attribute, bytes.data(), bytes.size());
  if (size < 0) {
    const Status status = status_of(errno == ERANGE ? EAGAIN : errno, "getxattr");
    // Mounts that have no ACLs say so in many ways.
    const bool has_none =
        status.code == ENODATA || status.refused() || status.cause == Cause::permission;
    return has_none ? Status{} : status;
  }
  for (std::size_t at = sizeof acl_version; at + sizeof(AclEntry) <= static_cast<std::size_t>(size);
       at += sizeof(AclEntry)) {
    std::array<char, sizeof(AclEntry)> entry{};
    bytes.copy(entry.data(), entry.size(), at);
    out.push_back(std::bit_cast<AclEntry>(entry));
  }
  return {};
}

Status write_acl(int file, const std::vector<AclEntry>& acl) {
  std::string bytes(reinterpret_cast<const char*>(&acl_version), sizeof acl_version);
  bytes.append(reinterpret_cast<const char*>(acl.data()), acl.size() * sizeof(AclEntry));
  return checked(::fsetxattr(file, acl_attribute, bytes.data(), bytes.size(), 0), "fsetxattr");
}

class LinuxOs final : public PosixOs {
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
    const Mount mount =
        refresh_name(path, access == Access::create ? Lookup::create : Lookup::find);
    const Status status = PosixOs::open(path, access, direct, out, direct_status);
    return opened(mount, status, out);
  }

  Status create_limited(const Path& path, Sharing sharing, bool direct, Handle& out,
                        Status& direct_status) override {
    const Mount mount = refresh_name(path, Lookup::create);
    const Status status = PosixOs::create_limited(path, sharing, direct, out, direct_status);
    return opened(mount, status, out);
  }

  // SMB's locks are mandatory, and a save holds one on its manifest for a moment after the commit.
  Completion transfer(const Operation& operation) override {
    Completion completion = PosixOs::transfer(operation);
    if (completion.status.code == EACCES && mount_of(operation.handle) == Mount::smb) {
      completion.status.cause = Cause::transient;
    }
    return completion;
  }

  using PosixOs::status;
  Status status(const Path& path, bool follow_link, FileStatus& out) override {
    const bool is_gone = refresh_name(path, Lookup::find) == Mount::smb && is_being_removed(path);
    return is_gone ? status_of(ENOENT, "stat") : PosixOs::status(path, follow_link, out);
  }

  Status list(const Path& directory, std::vector<std::string>& names) override {
    refresh_listing(directory);
    return PosixOs::list(directory, names);
  }

  // The SMB client reports success without asking the server for anything.
  Status sync_directory(const Path& path) override {
    const Status status = PosixOs::sync_directory(path);
    const bool is_ignored = status.ok() && mount_of(path / "entry") == Mount::smb;
    return is_ignored ? status_of(ENOTSUP, "fsync") : status;
  }

  Status enter_direct(Handle handle) override {
    if (!takes_direct_pages(fd(handle))) return status_of(EINVAL, "statx");
    return checked(::fcntl(fd(handle), F_SETFL, O_DIRECT), "fcntl");
  }

  Status leave_direct(Handle handle) override {
    return checked(::fcntl(fd(handle), F_SETFL, 0), "fcntl");
  }

  Status allocate(Handle handle, std::uint64_t size_bytes) override {
    return checked(::fallocate(fd(handle), 0, 0, static_cast<off_t>(size_bytes)), "fallocate");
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

  Status volume_status(const Path& path, VolumeStatus& out) override {
    struct statfs native {};
    if (::statfs(path.c_str(), &native) < 0) return status_of(errno, "statfs");
    constexpr long fuse_magic = 0x65735546; // older headers lack it
    const bool in_memory = native.f_type == TMPFS_MAGIC || native.f_type == RAMFS_MAGIC;
    out = {native.f_bavail * static_cast<std::uint64_t>(native.f_frsize), in_memory, in_memory,
           native.f_type == fuse_magic};
    return {};
  }

  Status rename(const Path& from, const Path& to, bool replace) override {
    if (replace) return checked(::rename(from.c_str(), to.c_str()), "rename");
    constexpr unsigned no_replace = 1;
    return rename_with_flag(from, to, no_replace);
  }

  Status permissions(const Path& path, Permissions& out) override {
    if (const Status status = PosixOs::permissions(path, out); !status.ok()) return status;
    const Status status = read_acl(path, out.acl);
    // rclone's mount answers EIO when it is asked for an attribute that it does not have.
    VolumeStatus volume;
    const bool has_none =
        status.code == EIO && volume_status(path, volume).ok() && volume.user_space;
    return has_none ? Status{} : status;
  }

  Status set_mode(Handle handle, const Permissions& permissions) override {
    const Status status =
        permissions.acl.empty() ? Status{} : write_acl(fd(handle), permissions.acl);
    return status.ok() ? PosixOs::set_mode(handle, permissions) : status;
  }

  Status exchange(const Path& one, const Path& other) override {
    constexpr unsigned swap_names = 2;
    return rename_with_flag(one, other, swap_names);
  }

private:
  static Status opened(Mount mount, Status status, Handle handle) {
    if (mount != Mount::smb) return status;
    if (status.ok()) close_without_delay(handle);
    // The server gives EINVAL while this client has the file open under another of its hard links.
    if (status.cause == Cause::invalid) status.cause = Cause::transient;
    return status;
  }
};

} // namespace

std::shared_ptr<Os> native_os() {
  return with_smb_names(std::make_shared<LinuxOs>(),
                        [](const Path& path) { return mount_of(path) == Mount::smb; });
}

} // namespace dscheckpoint::aio
