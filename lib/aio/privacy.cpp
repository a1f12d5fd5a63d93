#include "aio/privacy.hpp"

#include "aio/file.hpp"
#include "aio/paths.hpp"
#include "base/failure.hpp"

#include <algorithm>

namespace dscheckpoint::aio {
namespace {

constexpr std::uint32_t may_read = 4;
constexpr std::uint32_t may_enter = 1;
constexpr std::uint32_t group_bits = 070;
constexpr std::uint32_t other_bits = 07;
constexpr std::uint32_t set_id_bits = 06000;

// Those besides the owner who have `right`. With an ACL, the mode's group bits are the ACL's mask.
Audience granted(const Permissions& permissions, std::uint32_t right) {
  const bool mask_allows = ((permissions.mode >> 3U) & right) != 0;
  if (!mask_allows) return {.everybody = false};
  Audience named{.everybody = false};
  bool denies_a_group = false;
  if (permissions.acl.empty()) named.groups.insert(permissions.group);
  for (const AclEntry& entry : permissions.acl) {
    const bool allows = (entry.rights & right) != 0;
    if (entry.tag == AclEntry::user) {
      if (!allows) return {.everybody = false}; // that user may be in any of the groups
      named.users.insert(entry.id);
    } else if (entry.tag == AclEntry::group || entry.tag == AclEntry::owning_group) {
      if (allows) named.groups.insert(entry.tag == AclEntry::group ? entry.id : permissions.group);
      denies_a_group = denies_a_group || !allows;
    }
  }
  return (permissions.mode & right) != 0 && !denies_a_group ? Audience{} : named;
}

Audience granted_with_owner(const Permissions& permissions, std::uint32_t right) {
  Audience audience = granted(permissions, right);
  if (!audience.everybody) audience.users.insert(permissions.owner);
  return audience;
}

// granted() errs towards fewer people, which suits a source. This errs towards more.
bool shows_only_to(const Permissions& permissions, const Audience& limit) {
  if (limit.everybody) return true;
  if ((permissions.mode & may_read) != 0) return false;
  Permissions granting = permissions;
  std::erase_if(granting.acl, [&](const AclEntry& entry) {
    return entry.tag == AclEntry::user &&
           ((entry.rights & may_read) == 0 || entry.id == permissions.owner);
  });
  return granted(granting, may_read).is_within(limit);
}

// Whether the new file has the right group is known only once it exists.
Sharing first_try_for(const Audience& limit) {
  return limit.groups.empty() && limit.users.size() <= 1 ? Sharing::owner : Sharing::group;
}

void note_modes_ignored(Context& context) {
  context.note_fallback("the file system does not keep permissions; the output may be readable by "
                        "more people than its source");
}

void set_mode(Context& context, File& file, const Permissions& permissions) {
  const Status status = file.set_mode(permissions);
  if (status.refused() || status.cause == Cause::permission) return note_modes_ignored(context);
  check(status, file.path());
}

void confine_to(Context& context, File& file, Permissions now, const Audience& limit) {
  now.mode &= ~other_bits;
  if (!shows_only_to(now, limit)) now.mode &= ~group_bits;
  now.acl.clear(); // which leaves the file's own in place
  set_mode(context, file, now);
}

// Whether a file or folder that was created for its group has turned out to have the wrong one.
bool has_wrong_group(Context& context, const std::optional<Permissions>& made,
                     const Audience& limit, Sharing sharing) {
  if (!made || shows_only_to(*made, limit)) return false;
  if (sharing == Sharing::group && (made->mode & other_bits) == 0) return true;
  note_modes_ignored(context);
  return false;
}

} // namespace

std::optional<Permissions> permissions_if_present(Context& context, const Path& path) {
  Permissions out;
  const Status status = context.retrying([&] { return context.os().permissions(path, out); });
  if (status.cause == Cause::not_found || status.cause == Cause::stale) return std::nullopt;
  check(status, path);
  return out;
}

void Audience::intersect(const Audience& other) {
  if (other.everybody) return;
  if (everybody) {
    *this = other;
    return;
  }
  std::erase_if(users, [&](std::uint32_t id) { return !other.users.contains(id); });
  std::erase_if(groups, [&](std::uint32_t id) { return !other.groups.contains(id); });
}

bool Audience::is_within(const Audience& other) const {
  return other.everybody || (!everybody && std::ranges::includes(other.users, users) &&
                             std::ranges::includes(other.groups, groups));
}

void Privacy::add_source(const Path& path) {
  const std::lock_guard lock(mutex_);
  sources_.push_back(path);
}

std::vector<Path> Privacy::sources() {
  const std::lock_guard lock(mutex_);
  return sources_;
}

void Privacy::start_over() {
  const std::lock_guard lock(mutex_);
  sources_.resize(context_.options().private_as.size());
  examined_count_ = 0;
  by_modes_ = by_folders_ = {};
}

void Privacy::add_replaced(const Path& path) {
  const std::optional<Permissions> found = permissions_if_present(context_, path);
  const std::lock_guard lock(mutex_);
  if (found) by_modes_.intersect(granted_with_owner(*found, may_read));
}

void Privacy::set_destination(const Path& path) {
  const std::lock_guard lock(mutex_);
  destination_ = path;
  at_destination_.reset();
}

Audience Privacy::who_reaches(const Path& real_folder) {
  if (real_folder.empty()) return {};
  if (const auto known = folders_.find(real_folder); known != folders_.end()) return known->second;
  Audience audience = is_root(real_folder) ? Audience{} : who_reaches(real_folder.parent_path());
  if (to_utf8(real_folder.filename()).starts_with(work_folder_prefix)) return audience;
  Permissions found;
  const Status status =
      context_.retrying([&] { return context_.os().permissions(real_folder, found); });
  // A process can work below a folder that it may not enter. That folder has then set the limit.
  if (status.cause != Cause::permission) {
    check(status, real_folder);
    audience.intersect(granted_with_owner(found, may_enter));
  }
  return folders_[real_folder] = audience;
}

void Privacy::examine_sources() {
  for (; examined_count_ < sources_.size(); ++examined_count_) {
    const Path& path = sources_[examined_count_];
    const std::optional<Permissions> found = permissions_if_present(context_, path);
    by_modes_.intersect(found ? granted_with_owner(*found, may_read)
                              : Audience{.everybody = false});
    Path real;
    const Status resolved = context_.retrying([&] { return context_.os().real_path(path, real); });
    if (resolved.ok()) {
      by_folders_.intersect(who_reaches(real.parent_path()));
      continue;
    }
    // A process can work in a folder whose parents it may not enter.
    if (resolved.cause != Cause::permission && resolved.cause != Cause::not_found) {
      check(resolved, path);
    }
    by_folders_.intersect({.everybody = false});
  }
}

Audience Privacy::limit() {
  const std::lock_guard lock(mutex_);
  examine_sources();
  if (by_folders_.everybody) return by_modes_;
  for (Path path = destination_.value_or(Path()); !at_destination_; path = parent_directory(path)) {
    Path real;
    Status resolved{Cause::permission};
    if (!path.empty()) {
      resolved = context_.retrying([&] { return context_.os().real_path(path, real); });
    }
    if (resolved.ok()) {
      at_destination_ = who_reaches(real);
    } else if (resolved.cause == Cause::permission || path == parent_directory(path)) {
      at_destination_ = Audience{};
    } else if (resolved.cause != Cause::not_found) {
      check(resolved, path);
    }
  }
  Audience limit = by_modes_;
  if (!at_destination_->is_within(by_folders_)) limit.intersect(by_folders_);
  return limit;
}

Audience Privacy::limit_in_place_of(const Path& replaced) {
  Audience audience = limit();
  const std::optional<Permissions> found = permissions_if_present(context_, replaced);
  if (found) audience.intersect(granted_with_owner(*found, may_read));
  return audience;
}

Status create_within(Context& context, const Audience& limit, const Path& path, bool direct,
                     Handle& out, Status& direct_status) {
  Os& os = context.os();
  if (limit.everybody) {
    return context.retrying(
        [&] { return os.open(path, Access::create, direct, out, direct_status); });
  }
  const auto create = [&](Sharing sharing) {
    return context.retrying(
        [&] { return os.create_limited(path, sharing, direct, out, direct_status); });
  };
  const Sharing sharing = first_try_for(limit);
  if (const Status created = create(sharing); !created.ok()) return created;
  try {
    if (!has_wrong_group(context, permissions_if_present(context, path), limit, sharing)) return {};
  } catch (...) {
    static_cast<void>(os.close(out));
    discard_file(context, path);
    throw;
  }
  // A change of mode would not shut out somebody who has opened the file already.
  static_cast<void>(os.close(out));
  const Status removed = context.retrying([&] { return os.remove(path); });
  return removed.ok() || removed.cause == Cause::not_found ? create(Sharing::owner) : removed;
}

Status make_directory_within(Context& context, const Audience& limit, const Path& path) {
  Os& os = context.os();
  if (limit.everybody) return context.retrying([&] { return os.make_directory(path); });
  const Sharing sharing = first_try_for(limit);
  const Status made = context.retrying([&] { return os.make_limited_directory(path, sharing); });
  if (!made.ok() || sharing == Sharing::owner) return made;
  try {
    const std::optional<Permissions> now = permissions_if_present(context, path);
    if (has_wrong_group(context, now, limit, sharing)) {
      File folder(context, path, Access::read);
      confine_to(context, folder, now.value(), limit);
    }
  } catch (...) {
    discard_directory(context, path);
    throw;
  }
  return made;
}

bool is_within_limit(Context& context, const Path& path) {
  const Audience limit = context.privacy().limit();
  if (limit.everybody) return true;
  const std::optional<Permissions> found = permissions_if_present(context, path);
  return !found || shows_only_to(*found, limit);
}

void confine(Context& context, File& file) {
  const Audience limit = context.privacy().limit();
  if (limit.everybody) return;
  const std::optional<Permissions> now = permissions_if_present(context, file.path());
  if (now && !shows_only_to(*now, limit)) confine_to(context, file, *now, limit);
}

bool give_permissions(Context& context, Permissions wanted, const Path& draft) {
  Permissions now;
  check(context.retrying([&] { return context.os().permissions(draft, now); }), draft);
  if (wanted == now) return true;
  File file(context, draft, Access::read);
  // Root may be working in another user's folder, and must not give away what a link leads to.
  const std::optional<FileStatus> entry = status_if_present(context, draft, Links::keep);
  if (!entry || entry->type == FileType::link || entry->inode != file.status().inode) {
    fail(ErrorKind::io, text("{} was replaced while it was being written", to_utf8(draft)));
  }
  const auto give_to = [&](std::uint32_t owner) {
    if (owner == now.owner && wanted.group == now.group) return true;
    const Status status = file.set_owner(owner, wanted.group);
    if (!status.refused() && status.cause != Cause::permission) check(status, draft);
    return status.ok();
  };
  const bool is_given = give_to(wanted.owner);
  if (!is_given) {
    wanted.mode &= ~set_id_bits;
    if (!give_to(now.owner)) {
      const bool is_public = granted(wanted, may_read).everybody;
      wanted.mode &= is_public ? ~020U : ~(group_bits | other_bits);
      wanted.acl.clear();
    }
  }
  // An ACL that the draft has inherited from its folder must go, and three plain entries say so.
  if (wanted.acl.empty() && !now.acl.empty()) {
    const auto rights = [&](unsigned shift) {
      return static_cast<std::uint16_t>((wanted.mode >> shift) & other_bits);
    };
    wanted.acl = {{AclEntry::owning_user, rights(6)},
                  {AclEntry::owning_group, rights(3)},
                  {AclEntry::others, rights(0)}};
  }
  set_mode(context, file, wanted);
  file.sync();
  file.close();
  return is_given;
}

void copy_permissions(Context& context, const Path& original, const Path& draft) {
  const std::optional<Permissions> wanted = permissions_if_present(context, original);
  if (!wanted || give_permissions(context, *wanted, draft)) return;
  context.warn(text("{} now has another owner or group, because this user cannot give files away",
                    to_utf8(original)));
}

} // namespace dscheckpoint::aio
