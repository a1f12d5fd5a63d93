// Keeps what an operation creates from being readable by more people than its sources, or than what
// it replaces.
//
// Each Context has one Privacy. The operation names its sources and the files that it replaces, and
// every file or folder that the Context creates afterwards gets a mode within that limit at its
// creation. The limit only takes access away, so the umask, setgid folders and default ACLs still
// decide the rest. A system or file system without modes sets no limit and obeys none.
#pragma once

#include "aio/os.hpp"

#include <map>
#include <mutex>
#include <optional>
#include <set>

namespace dscheckpoint::aio {

class Context;
class File;

// The names of the library's hidden work folders start with this. Such a folder may be closed to
// others while it is in use, which says nothing about who may read what passes through it.
inline constexpr std::string_view work_folder_prefix = ".dscheckpoint-";

// A set of people: everybody, or the members of some groups together with some single users.
struct Audience {
  bool everybody = true;
  std::set<std::uint32_t> users;
  std::set<std::uint32_t> groups;

  void intersect(const Audience& other);
  [[nodiscard]] bool is_within(const Audience& other) const;
};

// Safe to share between threads.
class Privacy {
public:
  explicit Privacy(Context& context) : context_(context) {}

  // Limits the operation to those who can read the file or folder `path`, and can enter the folders
  // that lead to it. The call makes no I/O: the path is examined before the next creation, and one
  // that has gone by then counts as private.
  void add_source(const Path& path);
  // Limits the operation to those whom the mode of `path` lets read it. A missing path is ignored.
  void add_replaced(const Path& path);
  // Names the place in which the output will lie; it need not exist yet. If its folders keep out
  // everybody whom the sources' folders keep out, those folders do not narrow any mode.
  void set_destination(const Path& path);
  // Forgets the sources and the replaced files, for the next of several independent outputs.
  void start_over();

  [[nodiscard]] std::vector<Path> sources();
  [[nodiscard]] Audience limit();
  // The limit for one file that will take the place of `replaced`.
  [[nodiscard]] Audience limit_in_place_of(const Path& replaced);

private:
  void examine_sources();
  Audience who_reaches(const Path& real_folder);

  Context& context_;
  std::mutex mutex_;
  std::vector<Path> sources_; // those of IoOptions::private_as come first
  std::size_t examined_count_ = 0;
  Audience by_modes_;
  Audience by_folders_;
  std::optional<Path> destination_;
  std::optional<Audience> at_destination_;
  std::map<Path, Audience> folders_; // the results of who_reaches()
};

// Os::open() with Access::create, and Os::make_directory(), within `limit`. Both retry.
Status create_within(Context& context, const Audience& limit, const Path& path, bool direct,
                     Handle& out, Status& direct_status);
Status make_directory_within(Context& context, const Audience& limit, const Path& path);

// Whether nobody outside the context's limit, other than the owner, can read `path`.
bool is_within_limit(Context& context, const Path& path);
// Takes away the access that exceeds the context's limit. It is for a file that is still empty, and
// that had to be created before all sources were known.
void confine(Context& context, File& file);

std::optional<Permissions> permissions_if_present(Context& context, const Path& path);

// Gives the finished file or folder `draft` this owner, group, mode and ACL, durably. Only root can
// give a file away: the call returns false if the owner or the group could not be set, and a group
// that could not be set gets no access of its own.
bool give_permissions(Context& context, Permissions wanted, const Path& draft);
// The same with the permissions of `original`, unless that is missing. A lost owner is a warning.
void copy_permissions(Context& context, const Path& original, const Path& draft);

} // namespace dscheckpoint::aio
