#include "aio/paths.hpp"

#include "aio/system.hpp"
#include "base/failure.hpp"

#include <algorithm>

namespace dscheckpoint::aio {
namespace {

bool discarded(Context& context, const Status& status, const Path& path) {
  if (status.ok() || status.cause == Cause::not_found) return true;
  context.warn(text("could not remove {} ({})", to_utf8(path), reason(status)));
  return false;
}

// The names of an NFS client's removed files, and of those that with_smb_names() removes.
bool is_placeholder_name(std::string_view name) {
  constexpr std::size_t prefix_size = 4;
  constexpr std::size_t least_digits = 16;
  return (name.starts_with(".nfs") || name.starts_with(".smb")) &&
         name.size() >= prefix_size + least_digits &&
         name.find_first_not_of("0123456789abcdef", prefix_size) == name.npos;
}

// For file systems that cannot refuse a taken name as part of a rename.
Status rename_without_flag(Context& context, const Path& from, const Path& to,
                           const std::function<void()>& on_linked) {
  Os& os = context.os();
  Status linked = context.retrying([&] { return os.link(from, to); });
  // NFS can report a failure for a link that it made.
  FileStatus original;
  FileStatus second;
  if (!linked.ok() && os.status(from, false, original).ok() && os.status(to, false, second).ok() &&
      same_file(original, second)) {
    linked = {};
  }
  if (linked.ok() && on_linked) on_linked();
  if (linked.ok()) discard_file(context, from);
  // Mounts that have no links say so in many ways: rclone's gives EIO.
  if (!linked.refused() && linked.cause != Cause::permission && linked.cause != Cause::other) {
    return linked;
  }

  context.note_fallback("the file system has no exclusive rename; if two writers race for one new "
                        "path, the later one replaces the earlier");
  if (status_if_present(context, to, Links::keep)) return {Cause::exists, 0, "rename"};
  return context.retrying([&] { return os.rename(from, to, true); });
}

} // namespace

Path tidy_path(const Path& path) {
  if (path.empty()) refuse("the path is empty");
  if (const std::string problem = spelling_problem(path); !problem.empty()) refuse("{}", problem);
  if (path.native().find(Path::value_type{}) != Path::string_type::npos) {
    refuse("the path {} holds a NUL character", quote(to_utf8(path)));
  }
  return path.has_filename() || is_root(path) ? path : path.parent_path();
}

Path parent_directory(const Path& path) {
  if (!path.has_parent_path()) return ".";
  return is_root(path) ? path : path.parent_path();
}

Path path_below(const Path& folder, std::string_view relative) {
  Path path = folder;
  for (std::size_t start = 0; start < relative.size();) {
    const std::size_t end = std::min(relative.find('/', start), relative.size());
    const std::string_view name = relative.substr(start, end - start);
    if (const std::string problem = name_problem(name); !problem.empty()) {
      refuse("{} cannot be a file's name here: {}", quote(relative), problem);
    }
    path /= from_utf8(name);
    start = end + 1;
  }
  return path;
}

bool same_file(const FileStatus& one, const FileStatus& other) {
  return one.device == other.device && one.inode == other.inode && one.inode != 0;
}

FileStatus path_status(Context& context, const Path& path) {
  FileStatus out;
  check(context.retrying([&] { return context.os().status(path, true, out); }), path);
  return out;
}

std::optional<FileStatus> status_if_present(Context& context, const Path& path, Links links) {
  FileStatus out;
  const auto look = [&] { return context.os().status(path, links == Links::follow, out); };
  Status status = context.retrying(look);
  // Another machine has removed or replaced the file during the call. A second look tells which.
  if (status.cause == Cause::stale) status = context.retrying(look);
  if (status.cause == Cause::not_found) return std::nullopt;
  check(status, path);
  return out;
}

Path read_link(Context& context, const Path& path) {
  Path target;
  check(context.retrying([&] { return context.os().read_link(path, target); }), path);
  return target;
}

VolumeStatus volume_status(Context& context, const Path& path) {
  VolumeStatus out;
  return context.os().volume_status(path, out).ok() ? out : VolumeStatus{};
}

std::vector<std::string> list_directory(Context& context, const Path& path) {
  std::vector<std::string> names;
  check(context.retrying([&] { return context.os().list(path, names); }), path);
  std::ranges::sort(names);
  return names;
}

void sync_directory(Context& context, const Path& path) {
  const Status status = context.os().sync_directory(path);
  if (!status.refused()) return check(status, path);
  context.note_fallback(text("directories cannot be synced ({}); names are as durable as the file "
                             "system makes them",
                             reason(status)));
}

bool discard_file(Context& context, const Path& path) {
  return discarded(context, context.retrying([&] { return context.os().remove(path); }), path);
}

bool discard_directory(Context& context, const Path& path) {
  Os& os = context.os();
  const auto remove = [&] { return context.retrying([&] { return os.remove_directory(path); }); };
  Status status = remove();
  std::vector<std::string> names;
  if (status.cause == Cause::exists && os.list(path, names).ok() &&
      std::ranges::all_of(names, is_placeholder_name)) {
    // This fails while a process on this machine has the file open, whose close then removes it.
    for (const std::string& name : names) static_cast<void>(os.remove(path / name));
    status = remove();
  }
  return status.cause != Cause::exists && discarded(context, status, path);
}

bool is_removed_file(Context& context, const Path& path) {
  return is_placeholder_name(to_utf8(path.filename())) ||
         !status_if_present(context, path, Links::keep);
}

Status rename_path(Context& context, const Path& from, const Path& to, bool replace,
                   const std::function<void()>& on_linked) {
  const Status status = context.retrying([&] { return context.os().rename(from, to, replace); });
  return status.refused() && !replace ? rename_without_flag(context, from, to, on_linked) : status;
}

void rename_checked(Context& context, const Path& from, const Path& to, bool replace) {
  const FileStatus before = status_if_present(context, from, Links::keep).value_or(FileStatus{});
  const Status status = rename_path(context, from, to, replace);
  if (status.ok()) return;
  const std::optional<FileStatus> after = status_if_present(context, to, Links::keep);
  if (!after || !same_file(before, *after)) check(status, to);
}

void make_directory(Context& context, const Path& path) {
  check(make_directory_within(context, context.privacy().limit(), path), path);
}

NewDirectories::NewDirectories(Context& context, const Path& path, const Audience& limit)
    : context_(context), path_(path) {
  try {
    create(path, limit);
  } catch (...) {
    remove_created();
    throw;
  }
}

void NewDirectories::create(const Path& path, const Audience& limit) {
  std::optional<FileStatus> found = status_if_present(context_, path);
  if (!found) {
    if (path.has_parent_path() && !is_root(path)) create(path.parent_path(), {});
    const Status status = make_directory_within(context_, limit, path);
    if (status.ok()) return created_.push_back(path);
    if (status.cause != Cause::exists) check(status, path);
    found = path_status(context_, path); // somebody else was faster, or it is a dangling link
  }
  if (found->type != FileType::directory) {
    throw Error(Fault{.kind = ErrorKind::exists,
                      .cause = "it exists and is not a directory",
                      .path = to_utf8(path),
                      .advice = "Choose another path"});
  }
}

void NewDirectories::sync_parents() {
  const std::uint64_t device = path_status(context_, path_).device;
  for (Path child = path_; !is_root(child); child = child.parent_path()) {
    const Path parent = parent_directory(child);
    if (std::ranges::find(created_, child) != created_.end()) {
      sync_directory(context_, parent);
      continue;
    }
    if (path_status(context_, parent).device != device) return;
    // A folder that this user may pass through but not open holds no entry that we made.
    const Status status = context_.os().sync_directory(parent);
    if (!status.refused() && status.cause != Cause::permission) check(status, parent);
  }
}

void NewDirectories::remove_created() noexcept {
  for (; !created_.empty(); created_.pop_back()) discard_directory(context_, created_.back());
}

} // namespace dscheckpoint::aio
