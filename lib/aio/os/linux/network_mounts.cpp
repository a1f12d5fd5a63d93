#include "aio/os/linux/network_mounts.hpp"

#include "aio/os/posix/posix_os.hpp"
#include "aio/paths.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

namespace dscheckpoint::aio {
namespace {

Mount mount_with(const struct statfs& volume) {
  switch (static_cast<std::uint32_t>(volume.f_type)) { // older headers lack the names
  case 0x6969: return Mount::nfs;
  case 0xFF534D42:
  case 0xFE534D42: return Mount::smb;
  default: return Mount::other;
  }
}

// A statfs is a request to the server, so each thread keeps its last answer. It does so only
// briefly, since the device number of a mount that has ended goes to the next one.
Mount mount_of_folder(const Path& folder, dev_t device) {
  using Clock = std::chrono::steady_clock;
  struct Answer {
    dev_t device = 0;
    Mount mount = Mount::other;
    Clock::time_point expiry;
  };
  if (major(device) != 0) return Mount::other; // a block device
  thread_local Answer last;
  if (last.device != device || Clock::now() >= last.expiry) {
    struct statfs volume {};
    if (::statfs(folder.c_str(), &volume) < 0) return Mount::other;
    last = {device, mount_with(volume), Clock::now() + std::chrono::seconds(1)};
  }
  return last.mount;
}

// The nearest folder above a path that this client believes to exist.
struct Ancestor {
  Path folder;
  Path child; // its entry on the way to the path
  Mount mount = Mount::other;
  off_t listing_bytes = 0;
};

Ancestor find_ancestor(const Path& path) {
  for (Ancestor found{parent_directory(path), path};;) {
    struct stat native {};
    if (::stat(found.folder.c_str(), &native) == 0) {
      found.mount = mount_of_folder(found.folder, native.st_dev);
      found.listing_bytes = native.st_size;
      return found;
    }
    if ((errno != ENOENT && errno != ESTALE) || found.folder == found.child) return found;
    found.child = found.folder;
    found.folder = parent_directory(found.child);
  }
}

void fetch_attributes(const Path& path) {
  struct statx unused {};
  static_cast<void>(
      ::statx(AT_FDCWD, path.c_str(), AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &unused));
}

using Listing = std::unique_ptr<DIR, int (*)(DIR*)>;

// Opens a folder so that its names will come from the server. The result is null on failure.
Listing drop_listing(const Path& folder) {
  Listing stream(::opendir(folder.c_str()), ::closedir);
  if (stream) static_cast<void>(::posix_fadvise(::dirfd(stream.get()), 0, 0, POSIX_FADV_DONTNEED));
  return stream;
}

// NFS 3 detects a change by the folder's time, which two changes in one tick of the server's clock
// share. A name that the client missed between those two would stay missing for ever. No call
// repeats such a lookup, but a listing corrects those of the names that it brings.
void doubt_miss(const Ancestor& ancestor) {
  constexpr off_t largest_listed_bytes = 1 << 20;
  struct stat unused {};
  if (::lstat(ancestor.child.c_str(), &unused) == 0 || errno != ENOENT) return;
  if (ancestor.listing_bytes > largest_listed_bytes) return;
  const Listing stream = drop_listing(ancestor.folder);
  while (stream && ::readdir(stream.get()) != nullptr) continue;
}

void refresh_below(const Ancestor& ancestor, const Path& path) {
  if (ancestor.mount == Mount::nfs) {
    // NFS trusts a folder's cached lookups until it sees the folder's attributes change. The outer
    // folder matters too, because a run's steps are renamed.
    fetch_attributes(parent_directory(ancestor.folder));
    fetch_attributes(ancestor.folder);
  } else {
    // SMB remembers a missing name for a second, except for a call that would create it. This link
    // looks the name up in that way, and then always fails, as a folder cannot be linked.
    [[maybe_unused]] const int failed = ::link("/", ancestor.child.c_str());
  }
  fetch_attributes(path);
}

} // namespace

Mount mount_of(const Path& path) { return find_ancestor(path).mount; }

Mount mount_of(Handle handle) {
  struct statfs volume {};
  return ::fstatfs(fd(handle), &volume) == 0 ? mount_with(volume) : Mount::other;
}

Mount refresh_name(const Path& path, Lookup lookup) {
  const Ancestor ancestor = find_ancestor(path);
  if (ancestor.mount != Mount::other) refresh_below(ancestor, path);
  if (ancestor.mount == Mount::nfs && lookup == Lookup::find) doubt_miss(ancestor);
  return ancestor.mount;
}

// A cached listing has the weakness that doubt_miss() describes.
void refresh_listing(const Path& folder) {
  refresh_name(folder, Lookup::find);
  if (mount_of(folder / "entry") == Mount::nfs) drop_listing(folder); // it may be a mount's root
}

// The client closes a file at once if any call has concerned its locks. This one takes no lock.
void close_without_delay(Handle handle) {
  struct flock query {};
  query.l_type = F_RDLCK;
  query.l_len = 1;
  query.l_start = INT64_MAX - 1; // no read reaches this byte while the server tries the lock
  static_cast<void>(::fcntl(fd(handle), F_GETLK, &query));
}

bool is_being_removed(const Path& path) {
  struct stat native {};
  return ::lstat(path.c_str(), &native) == 0 && S_ISREG(native.st_mode) && native.st_nlink == 0;
}

} // namespace dscheckpoint::aio
