#include "store/sealed_keeping.hpp"

#include "aio/paths.hpp"
#include "aio/privacy.hpp"
#include "base/failure.hpp"
#include "format/names.hpp"
#include "format/sealed.hpp"
#include "store/file/publishing.hpp"
#include "store/rival_weights.hpp"
#include "store/sealed.hpp"

#include <algorithm>
#include <set>

namespace dscheckpoint::store {
namespace {

// The seal's or the checkpoint's own folder is out of the way of other programs. A file from a
// private subfolder stays there, because its mode alone may not protect it.
Path keeping_folder(aio::Context& context, const Place& directory, const SealedPart& file) {
  const auto [root, path] = sealed_place(directory, file);
  for (std::size_t end = path.find('/'); end != path.npos; end = path.find('/', end + 1)) {
    const auto found =
        aio::permissions_if_present(context, aio::path_below(root, path.substr(0, end)));
    if (!found || (found->mode & 055U) != 055U || !found->acl.empty()) {
      return aio::parent_directory(aio::path_below(root, path));
    }
  }
  return directory;
}

// A free name in `folder`, or the one that an interrupted repair has given to this file already.
std::pair<Path, bool> find_kept_name(aio::Context& context, const Path& folder, const Path& file,
                                     const aio::FileStatus& status) {
  for (unsigned number = 1;; ++number) {
    Path name = folder / from_utf8(format::kept_name(to_utf8(file.filename()), number));
    const auto taken = aio::status_if_present(context, name, aio::Links::keep);
    if (!taken || aio::same_file(*taken, status)) return {std::move(name), taken.has_value()};
  }
}

Path keep_aside(aio::Context& context, const Path& folder, const Path& file,
                const aio::FileStatus& status) {
  auto [name, is_kept] = find_kept_name(context, folder, file, status);
  const Path& link = name;
  if (is_kept || context.retrying([&] { return context.os().link(file, link); }).ok()) return name;
  // Without hard links the file is renamed, within its folder so that a power cut cannot lose it.
  std::tie(name, is_kept) = find_kept_name(context, aio::parent_directory(file), file, status);
  if (!is_kept) aio::rename_checked(context, file, name, false);
  return name;
}

void keep_in_bucket(aio::Context& context, const Place& directory, const SealedPart& file,
                    std::vector<KeptFile>& kept) {
  const std::unique_ptr<Store> objects = open(context, directory);
  const std::shared_ptr<Object> own = file.in_place ? nullptr : objects->open(file.name, {});
  const std::shared_ptr<Object> there = own ? objects->open(file.path, {}) : nullptr;
  if (!there || have_same_bytes(*own, *there)) return; // an interrupted move leaves both
  const std::size_t start = file.path.rfind('/') + 1;
  std::string name;
  for (unsigned number = 1; name.empty() || objects->status(name); ++number) {
    name = file.path.substr(0, start) + format::kept_name(file.path.substr(start), number);
  }
  objects->promote(file.path, name, true);
  kept.push_back({file.path, directory / from_utf8(name)});
}

} // namespace

std::optional<Fault> obstacle_to(aio::Context& context, const Place& directory,
                                 const SealedPart& file) {
  if (!directory.is_local()) return std::nullopt;
  const auto [root, path] = sealed_place(directory, file);
  try {
    check_publishable(context, root.empty() ? Place(".") : root, path, true);
    return std::nullopt;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::exists) throw;
    return error.fault();
  }
}

std::optional<Path> find_unlisted_rival(aio::Context& context, const Stored& stored,
                                        const SealedPart& file) {
  if (!stored.directory.is_local()) return std::nullopt;
  const auto [root, path] = sealed_place(stored.directory, file);
  // The seal of one file does not say which others belong beside it.
  if (file.in_place && stored.directory.filename() != format::seal_suffix) return std::nullopt;
  const auto is_listed = [&](const std::string& rival) {
    const std::vector<FileInfo>& files = stored.manifest.files;
    return std::ranges::find(files, rival, &FileInfo::path) != files.end();
  };
  try {
    check_no_rival_weights(context, root.empty() ? Place(".") : root, {path}, "repair", is_listed);
    return std::nullopt;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::exists) throw;
    return from_utf8(error.fault().path);
  }
}

void publish_keeping(aio::Context& context, const Place& directory, const Manifest& manifest,
                     std::vector<KeptFile>& kept) {
  std::set<Path> folders;
  std::vector<std::pair<std::string, Path>> links;
  std::map<std::pair<std::uint64_t, std::uint64_t>, Path> names; // by device and inode
  for (const SealedPart& file : format::sealed_files(manifest)) {
    if (!directory.is_local()) {
      keep_in_bucket(context, directory, file, kept);
      continue;
    }
    const auto own = aio::status_if_present(context, directory / file.name, aio::Links::keep);
    if (!own || obstacle_to(context, directory, file)) continue;
    const Path path = sealed_path(directory, file);
    const auto there = aio::status_if_present(context, path, aio::Links::keep);
    if (!there || aio::same_file(*own, *there)) continue;
    if (there->type == aio::FileType::link) {
      links.emplace_back(file.path, path);
      continue;
    }
    const Path name = keep_aside(context, keeping_folder(context, directory, file), path, *there);
    // Publishing syncs a seal's folder before it removes a file from its path.
    const Path folder = aio::parent_directory(name);
    if (!file.in_place || folder != directory) folders.insert(folder);
    names[{there->device, there->inode}] = name;
    kept.push_back({file.path, name});
  }
  for (const auto& link : links) {
    const auto target = aio::status_if_present(context, link.second);
    if (!target) continue;
    Path real;
    aio::check(context.retrying([&] { return context.os().real_path(link.second, real); }),
               link.second);
    // The target may be another sealed file that is about to be replaced.
    if (const auto moved = names.find({target->device, target->inode}); moved != names.end()) {
      real = moved->second;
    }
    if (!real.empty()) kept.push_back({link.first, real});
  }
  for (const Path& folder : folders) aio::sync_directory(context, folder);
  commits(context, directory)->publish(manifest);
}

void sync_after_killed_repair(aio::Context& context, const Stored& stored) {
  const auto is_draft = [](const std::string& name) { return name.ends_with(".sealed"); };
  if (std::ranges::none_of(stored.manifest.files, format::is_small) ||
      std::ranges::none_of(open(context, stored.directory)->list(), is_draft)) {
    return;
  }
  const Path root = aio::parent_directory(stored.directory);
  std::set<Path> folders{root};
  for (const FileInfo& file : stored.manifest.files) {
    const std::string& path = file.path;
    for (std::size_t end = path.find('/'); end != path.npos; end = path.find('/', end + 1)) {
      if (format::is_small(file)) folders.insert(aio::path_below(root, path.substr(0, end)));
    }
  }
  for (const Path& folder : folders) {
    const auto status = aio::status_if_present(context, folder);
    if (status && status->type == aio::FileType::directory) aio::sync_directory(context, folder);
  }
}

void clear_if_deleted(aio::Context& context, const Stored& stored) {
  const Place& directory = stored.directory;
  if (!directory.is_local()) return;
  tidying(context, [&] {
    if (aio::status_if_present(context, manifest_path(directory))) return;
    for (const FileInfo& file : stored.manifest.files) {
      if (file.sealed) aio::discard_file(context, aio::path_below(directory, file.path));
    }
    aio::discard_directory(context, directory);
  });
}

} // namespace dscheckpoint::store
