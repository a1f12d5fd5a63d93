#include "store/sealed_access.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "format/names.hpp"
#include "format/sealed.hpp"
#include "store/sealed.hpp"

#include <algorithm>

namespace dscheckpoint::store {
namespace {

using aio::Audience;
using aio::Permissions;

constexpr std::uint32_t whoever_writes = UINT32_MAX; // as an owner: the user of this process
constexpr std::uint32_t shared_read_bits = 044;

Permissions permissions_of(aio::Context& context, const Path& path) {
  const std::optional<Permissions> found = aio::permissions_if_present(context, path);
  return found.value_or(Permissions{.owner = whoever_writes, .mode = 0600});
}

Audience readers_by_mode(aio::Context& context, const Path& path) {
  aio::Privacy privacy(context);
  privacy.add_replaced(path);
  return privacy.limit();
}

// Also counts the folders that lead to the target of a link, unless they protect `home` as well.
Audience readers_of_file(aio::Context& context, const Path& path, const Path& home) {
  const auto entry = aio::status_if_present(context, path, aio::Links::keep);
  if (entry && entry->type != aio::FileType::link) return readers_by_mode(context, path);
  aio::Privacy privacy(context);
  privacy.add_source(path);
  privacy.set_destination(home);
  return privacy.limit();
}

// Those who may both list and enter the folder.
Audience readers_of_folder(aio::Context& context, const Path& folder) {
  const Permissions own = permissions_of(context, folder);
  const bool lists_only = (own.mode & shared_read_bits & ~(own.mode << 2U)) != 0;
  return lists_only ? Audience{false, {own.owner}, {}} : readers_by_mode(context, folder);
}

// Takes from `base` the access of everybody outside `audience`.
Permissions narrowed(Permissions base, const Audience& audience) {
  if (audience.everybody) return base;
  const bool keeps_acl = std::ranges::all_of(base.acl, [&](const aio::AclEntry& entry) {
    if ((entry.rights & 4U) == 0) return true;
    if (entry.tag == aio::AclEntry::user) return audience.users.contains(entry.id);
    if (entry.tag == aio::AclEntry::group) return audience.groups.contains(entry.id);
    if (entry.tag == aio::AclEntry::owning_group) return audience.groups.contains(base.group);
    return entry.tag != aio::AclEntry::others;
  });
  base.mode &= ~07U;
  if (!keeps_acl || (base.acl.empty() && !audience.groups.contains(base.group))) {
    base.mode &= ~070U;
    base.acl.clear();
  }
  return base;
}

// For an object that holds data about a file with the permissions `base`.
Permissions as_data(Permissions base, const Audience& audience) {
  base.mode = (base.mode & 0664U) | 0600U;
  return narrowed(std::move(base), audience);
}

Permissions as_folder(Permissions base) {
  base.mode = (base.mode & 0664U) | 0700U | ((base.mode & shared_read_bits) >> 2U);
  for (aio::AclEntry& entry : base.acl) {
    entry.rights = static_cast<std::uint16_t>(entry.rights | ((entry.rights & 4U) >> 2U));
  }
  return base;
}

// The manifest belongs to the folder's owner and group, as far as they are in `audience`.
Permissions manifest_permissions(const Permissions& folder, const Audience& audience) {
  Permissions wanted{folder.owner, folder.group, 0644U | (folder.mode & 020U), {}};
  if (audience.everybody) return wanted;
  if (!audience.users.contains(wanted.owner)) {
    wanted.owner = audience.users.empty() ? whoever_writes : *audience.users.begin();
  }
  if (!audience.groups.empty() && !audience.groups.contains(wanted.group)) {
    wanted.group = *audience.groups.begin();
    wanted.mode &= ~020U;
  }
  return narrowed(wanted, audience);
}

bool have_same_readers(const Permissions& one, const Permissions& other) {
  const std::uint32_t bits = one.mode & shared_read_bits;
  if (bits != (other.mode & shared_read_bits)) return false;
  if (bits == 0 || (bits == shared_read_bits && one.acl.empty())) return true;
  return one.group == other.group && one.acl.size() == other.acl.size() &&
         std::ranges::equal(one.acl, other.acl, [](const auto& left, const auto& right) {
           return left.id == right.id && (left.rights & 4U) == (right.rights & 4U);
         });
}

// Returns false if the owner could not be set.
bool give_if_possible(aio::Context& context, Permissions wanted, const Path& path) {
  const Permissions now = permissions_of(context, path);
  if (now == Permissions{}) return true; // the system has no modes
  if (wanted.owner == whoever_writes) wanted.owner = now.owner;
  return aio::give_permissions(context, std::move(wanted), path);
}

// The readers of each folder below `root` that leads to a file, by its path and a '/'.
class FolderReaders {
public:
  FolderReaders(aio::Context& context, Path root) : context_(context), root_(std::move(root)) {}

  const Audience& above(const std::string& path) {
    const std::size_t end = path.rfind('/');
    if (end == path.npos) return everybody_;
    const std::string folder = path.substr(0, end);
    if (const auto known = known_.find(folder); known != known_.end()) return known->second;
    Audience audience = readers_of_folder(context_, aio::path_below(root_, folder));
    audience.intersect(above(folder));
    return known_[folder] = std::move(audience);
  }

  [[nodiscard]] const std::map<std::string, Audience>& all() const { return known_; }

private:
  aio::Context& context_;
  Path root_;
  Audience everybody_;
  std::map<std::string, Audience> known_;
};

} // namespace

SealAccess::SealAccess(aio::Context& context, const Path& sealed,
                       const std::vector<std::string>& paths)
    : context_(context) {
  const bool is_folder = paths.size() != 1 || !paths.front().empty();
  const Path home = is_folder ? sealed : aio::parent_directory(sealed);
  FolderReaders folders(context, sealed);
  std::vector<Audience> groups;
  for (const std::string& path : paths) {
    context.poll();
    const Path file = is_folder ? aio::path_below(sealed, path) : sealed;
    Audience readers = readers_of_file(context, file, home);
    readers.intersect(folders.above(path));
    const auto same = std::ranges::find_if(groups, [&](const Audience& other) {
      return other.is_within(readers) && readers.is_within(other);
    });
    files_[path] = {as_data(permissions_of(context, file), readers), false,
                    static_cast<std::size_t>(same - groups.begin())};
    if (same != groups.end()) continue;
    groups.push_back(std::move(readers));
    context.privacy().add_source(file);
  }

  // The manifest is for those who may read any of the files, if they may also see all the names.
  const auto widest = std::ranges::find_if(groups, [&](const Audience& candidate) {
    return std::ranges::all_of(groups,
                               [&](const Audience& one) { return one.is_within(candidate); });
  });
  Audience readers = widest == groups.end() ? Audience{} : *widest;
  const auto hide_names_of = [&](const Path& folder, const Audience& listers) {
    if (readers.is_within(listers)) return;
    readers.intersect(listers);
    private_folder_ = folder;
    context.privacy().add_replaced(folder);
  };
  const Permissions root = permissions_of(context, sealed);
  const bool enters_only = (root.mode & 011U & ~(root.mode >> 2U)) != 0;
  if (is_folder && enters_only) hide_names_of(sealed, readers_by_mode(context, sealed));
  for (const auto& [folder, listers] : folders.all()) {
    hide_names_of(aio::path_below(sealed, folder), listers);
  }
  manifest_ = is_folder ? manifest_permissions(root, readers) : files_.at("").permissions;
  for (auto& [path, file] : files_) file.is_open = readers.is_within(groups[file.group]);
}

const SealAccess::File& SealAccess::of_file(const std::string& path) const {
  return files_.contains("") ? files_.at("") : files_.at(path);
}

void SealAccess::for_each_object(const Manifest& manifest, const Visit& visit) const {
  for (std::size_t index = 0; index < manifest.shards.size(); ++index) {
    const ShardInfo& shard = manifest.shards[index];
    // The files that an XOR shard covers all have the same readers.
    const bool is_sum = shard.xor_parity && !shard.xor_parity->covers.empty();
    const auto& part = manifest.shards[is_sum ? index - shard.xor_parity->covers[0] : index].sealed;
    const Permissions& wanted = part ? of_file(part->path).permissions : manifest_;
    visit(shard.name, wanted);
    if (shard.parity) visit(format::parity_name(shard.name), wanted);
  }
  if (manifest.has_spare) visit(format::backup_name(manifest.id), manifest_);
}

void SealAccess::apply(const Stored& staged) const {
  const auto give = [&](const std::string& name, const Permissions& wanted) {
    give_if_possible(context_, wanted, staged.directory / name);
  };
  for_each_object(staged.manifest, give);
  give(format::marker_name(staged.manifest.id, format::Role::pending), manifest_);
}

void SealAccess::apply_to_folder(const Path& seal) const {
  const auto entry = aio::status_if_present(context_, seal, aio::Links::keep);
  if (entry && entry->type == aio::FileType::directory) { // a link's target is not ours to change
    give_if_possible(context_, as_folder(manifest_), seal);
  }
}

bool SealAccess::fits(const Stored& committed) const {
  const Manifest& manifest = committed.manifest;
  const Permissions found = permissions_of(context_, manifest_path(committed.directory));
  if (found == Permissions{}) return true; // the system has no modes
  const auto is_open = [&](const auto& file) { return file.second.is_open; };
  bool all_fit =
      have_same_readers(found, manifest_) &&
      (manifest.metadata.contains(seal_access_key) || std::ranges::all_of(files_, is_open));
  for (const FileInfo& file : manifest.files) {
    all_fit = all_fit && (!format::is_small(file) || of_file(file.path).is_open);
  }
  for_each_object(manifest, [&](const std::string& name, const Permissions& wanted) {
    all_fit =
        all_fit && have_same_readers(permissions_of(context_, committed.directory / name), wanted);
  });
  return all_fit;
}

RepairAccess::RepairAccess(aio::Context& context, const Stored& stored)
    : context_(context), stored_(stored) {
  if (stored.directory.is_local()) context.privacy().set_destination(stored.directory);
}

// The objects of an older seal got their modes from the umask, whatever the files had.
bool RepairAccess::trusts_relatives() const {
  return !format::is_in_place(stored_.manifest) ||
         stored_.manifest.metadata.contains(seal_access_key);
}

RepairAccess::Wanted RepairAccess::like(const Path& original,
                                        const std::vector<std::string>& relatives) {
  if (!stored_.directory.is_local()) return std::nullopt;
  const Permissions folder = permissions_of(context_, stored_.directory);
  if (folder == Permissions{}) return std::nullopt; // the system has no modes
  const auto is_file = [&](const Path& path) {
    const auto status = aio::status_if_present(context_, path);
    return status && status->type == aio::FileType::regular;
  };
  if (is_file(original)) {
    context_.privacy().add_source(original);
    const Permissions own = permissions_of(context_, original);
    const auto entry = aio::status_if_present(context_, original, aio::Links::keep);
    if (!entry || entry->type != aio::FileType::link) return own;
    return narrowed(own, readers_of_file(context_, original, aio::parent_directory(original)));
  }
  for (const std::string& name : relatives) {
    if (!is_file(stored_.directory / name)) continue;
    context_.privacy().add_source(stored_.directory / name);
    return as_data(permissions_of(context_, stored_.directory / name), {});
  }
  context_.privacy().add_source(original); // a missing source counts as private
  const Permissions home = permissions_of(context_, format::is_in_place(stored_.manifest)
                                                        ? aio::parent_directory(stored_.directory)
                                                        : stored_.directory);
  return Permissions{home.owner, home.group, 0600, {}};
}

RepairAccess::Wanted RepairAccess::for_manifest(std::string_view name) {
  std::vector<std::string> relatives{std::string(format::manifest_name),
                                     format::backup_name(stored_.manifest.id)};
  if (!format::is_in_place(stored_.manifest)) {
    for (const ShardInfo& shard : stored_.manifest.shards) relatives.push_back(shard.name);
  }
  return like(stored_.directory / name, relatives);
}

RepairAccess::Wanted RepairAccess::for_shard(std::size_t index) {
  const ShardInfo& shard = stored_.manifest.shards[index];
  const Path path = stored_.directory / shard.name;
  std::vector<std::string> relatives{format::parity_name(shard.name)};
  if (!format::is_in_place(stored_.manifest) || (!shard.sealed && !shard.xor_parity)) {
    relatives.emplace_back(format::manifest_name);
  } else if (shard.xor_parity && !shard.xor_parity->covers.empty() && trusts_relatives()) {
    relatives.push_back(stored_.manifest.shards[index - shard.xor_parity->covers[0]].name);
  } else if (shard.sealed && !object_status(context_, Place(path))) {
    const Wanted of_file = for_file(*shard.sealed, index);
    return of_file ? Wanted(as_data(*of_file, {})) : of_file;
  }
  return like(path, relatives);
}

RepairAccess::Wanted RepairAccess::for_parity(std::size_t index) {
  const Path path = stored_.directory / format::parity_name(stored_.manifest.shards[index].name);
  if (object_status(context_, Place(path))) return like(path, {});
  const std::optional<SealedPart>& part = stored_.manifest.shards[index].sealed;
  // The parity of a small shard is as good as a copy, so it must not be more readable than the
  // file.
  if (!part || trusts_relatives()) return like(path, {stored_.manifest.shards[index].name});
  return like(path, {});
}

RepairAccess::Wanted RepairAccess::for_file(const SealedPart& file,
                                            std::optional<std::size_t> first_shard) {
  const Path path = sealed_path(stored_.directory, file);
  const bool has_own_name =
      !file.name.empty() && object_status(context_, stored_.directory / file.name);
  std::vector<std::string> relatives;
  if (first_shard && trusts_relatives()) {
    const std::string& shard = stored_.manifest.shards[*first_shard].name;
    relatives = {shard, format::parity_name(shard)};
  }
  if (!first_shard || !file.in_place) relatives.emplace_back(format::manifest_name);
  return like(has_own_name ? stored_.directory / file.name : path, relatives);
}

void RepairAccess::give(const Wanted& wanted, std::string_view draft, std::string_view name) {
  if (!wanted || give_if_possible(context_, *wanted, stored_.directory / draft)) return;
  context_.warn(text("{} now belongs to this user, who cannot give files to their former owner",
                     quote(name)));
}

void RepairAccess::make_folders(const SealedPart& file) {
  if (!stored_.directory.is_local()) return;
  const auto [root, path] = sealed_place(stored_.directory, file);
  for (std::size_t end = path.find('/'); end != path.npos; end = path.find('/', end + 1)) {
    const Path folder = aio::path_below(root, path.substr(0, end));
    if (aio::status_if_present(context_, folder, aio::Links::keep)) continue;
    std::vector<std::string> relatives; // whoever may read the manifest could list the folder
    if (trusts_relatives()) relatives.emplace_back(format::manifest_name);
    const Wanted wanted = like(folder, relatives);
    aio::make_directory(context_, folder);
    if (wanted) give_if_possible(context_, as_folder(*wanted), folder);
  }
}

} // namespace dscheckpoint::store
