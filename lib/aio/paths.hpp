// Checked operations on names and directories.
#pragma once

#include "aio/context.hpp"

#include <functional>
#include <optional>

namespace dscheckpoint::aio {

enum class Links { follow, keep };

// `path` without a trailing separator. An empty path, or one that this OS cannot hold, is refused.
Path tidy_path(const Path& path);
Path parent_directory(const Path& path); // "." for a bare name
// `folder` and a '/'-separated path that came out of a file. A name that this OS cannot hold is
// refused: on Windows, one with a backslash or a colon would lead somewhere else.
Path path_below(const Path& folder, std::string_view relative);

// Each OS has its own. Use these, as MinGW's std::filesystem does not know network shares.
Path absolute_path(const Path& path);
Path home_folder(const std::string& user);      // of this process's user for ""; empty if unknown
bool is_root(const Path& path);                 // nothing is above it; true of an empty path
std::string spelling_problem(const Path& path); // why this OS would misread it; empty if it won't

bool same_file(const FileStatus& one, const FileStatus& other);
FileStatus path_status(Context& context, const Path& path); // follows links
std::optional<FileStatus> status_if_present(Context& context, const Path& path,
                                            Links links = Links::follow);
Path read_link(Context& context, const Path& path); // a relative result starts in the link's folder
VolumeStatus volume_status(Context& context, const Path& path); // the defaults if it cannot tell
std::vector<std::string> list_directory(Context& context, const Path& path); // sorted
void sync_directory(Context& context, const Path& path);

// Removes a file or an empty directory. A failure is a warning: nothing depends on it but space.
bool discard_file(Context& context, const Path& path);
bool discard_directory(Context& context, const Path& path);

// Whether an entry of a folder only stands for a file that was removed while it was open. NFS calls
// such a file .nfsXXXX, and SMB goes on listing its name. discard_directory() tries to remove
// these, as a client that has been lost never will.
bool is_removed_file(Context& context, const Path& path);

// Renames atomically. Without `replace`, a taken name is Cause::exists. Where a file system reports
// a failure for a rename that happened, as NFS can, so does this: look before cleaning up.
// Where a hard link stands in for the rename, `on_linked` runs before `from` is removed.
Status rename_path(Context& context, const Path& from, const Path& to, bool replace,
                   const std::function<void()>& on_linked = {});

// The same, but it throws, unless the failure turns out to have moved `from` all the same.
void rename_checked(Context& context, const Path& from, const Path& to, bool replace);
void make_directory(Context& context, const Path& path); // within the context's privacy limit

// Creates a directory and its missing parents, and removes the empty ones again unless kept. The
// parents get ordinary modes, and the directory itself keeps to the context's privacy limit.
class NewDirectories {
public:
  NewDirectories(Context& context, const Path& path)
      : NewDirectories(context, path, context.privacy().limit()) {}
  NewDirectories(Context& context, const Path& path, const Audience& limit);
  NewDirectories(const NewDirectories&) = delete;
  NewDirectories& operator=(const NewDirectories&) = delete;
  ~NewDirectories() { remove_created(); }

  // Makes the way to the directory durable. A run that was killed may have created any part of it
  // and not synced, so this covers every parent, and not just those of what was created here.
  void sync_parents();
  void keep() { created_.clear(); }

private:
  void create(const Path& path, const Audience& limit);
  void remove_created() noexcept;

  Context& context_;
  Path path_;
  std::vector<Path> created_; // outermost first
};

} // namespace dscheckpoint::aio
