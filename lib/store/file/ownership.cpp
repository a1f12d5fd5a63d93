#include "store/file/ownership.hpp"

#include "aio/file.hpp"
#include "aio/paths.hpp"
#include "aio/side_by_side.hpp"
#include "base/failure.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/notes.hpp"
#include "format/shard.hpp"

#include <algorithm>

namespace dscheckpoint::store {
namespace {

constexpr std::uint64_t head_bytes = 128;

enum class Content {
  gone,
  foreign,
  blank, // as a file of ours is when a kill or a power cut comes before its first bytes
  ours,
};

std::string read_head(aio::File& file) {
  return file.read_text(0, std::min(file.status().size_bytes, head_bytes));
}

bool is_blank(std::string_view head, std::string_view opening) {
  return head.find_first_not_of('\0') == head.npos || opening.starts_with(head);
}

Content shard_content(aio::File& file, std::uint64_t size_bytes) {
  const std::string head = read_head(file);
  // A repair writes a manifest under a shard's name.
  if (head.starts_with(format::shard_header_magic) || format::looks_like_manifest(head)) {
    return Content::ours;
  }
  const std::size_t tail = format::shard_trailer_magic.size();
  if (size_bytes >= tail &&
      file.read_text(size_bytes - tail, tail) == format::shard_trailer_magic) {
    return Content::ours;
  }
  return is_blank(head, format::shard_header_magic) ? Content::blank : Content::foreign;
}

Content content_of(aio::Context& context, const Path& path) {
  const auto status = aio::status_if_present(context, path, aio::Links::keep);
  if (!status) return Content::gone;
  if (status->type != aio::FileType::regular) return Content::foreign;
  if (status->size_bytes == 0) return Content::blank;
  const Path suffix = path.extension();
  if (suffix == ".tmp") return Content::foreign;  // that marker is never written to
  if (suffix == ".sealed") return Content::blank; // it may hold anything
  if (suffix == ".parity") {                      // which has no header, and only whole pages
    return status->size_bytes % limits::page_bytes == 0 ? Content::blank : Content::foreign;
  }
  const auto file = aio::File::open_if_present(context, path, aio::Access::read);
  if (!file) return Content::gone;
  if (suffix == ".shard") return shard_content(*file, file->status().size_bytes);
  // Where locks are mandatory, a running save's marker cannot be read. Nobody removes that one.
  if (suffix == ".pending" && file->test_lock().cause == aio::Cause::locked) return Content::ours;
  const std::string head = read_head(*file);
  if (is_blank(head, format::manifest_opening)) return Content::blank;
  return format::looks_like_manifest(head) ? Content::ours : Content::foreign;
}

// Adds the files that the manifest at `path` names. A damaged one names none.
void add_named_files(aio::Context& context, const Path& path, FileNames& names) {
  Manifest manifest;
  try {
    read_manifest_copy(context, Place(path), manifest);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::damaged && error.kind() != ErrorKind::usage) throw;
  }
  if (manifest.has_spare) names.insert(format::backup_name(manifest.id));
  for (const ShardInfo& shard : manifest.shards) {
    names.insert(shard.name);
    if (shard.sealed) names.insert(shard.sealed->name);
    if (shard.parity) names.insert(format::parity_name(shard.name));
  }
}

} // namespace

SaveFiles own_files(aio::Context& context, const Place& directory, const std::string& id,
                    const SaveFiles& files, const FileNames& vouched) {
  using format::Role;
  bool real = has_check_digits(id);
  SaveFiles own{.boards = files.boards};
  std::vector<Path> manifests;
  const auto is_own_marker = [&](Role role) {
    const Path path = directory / format::marker_name(id, role);
    const Content content = content_of(context, path);
    if (content == Content::ours && role == Role::dead) manifests.push_back(path);
    real = real || content == Content::ours;
    return content == Content::ours || content == Content::blank;
  };
  own.starting = files.starting && is_own_marker(Role::starting);
  own.pending = files.pending && is_own_marker(Role::pending);
  own.dead = files.dead && is_own_marker(Role::dead);

  std::vector<Content> contents(files.shards.size());
  aio::side_by_side(contents.size(), [&](std::size_t index) {
    const std::string& name = files.shards[index];
    contents[index] =
        vouched.contains(name) ? Content::ours : content_of(context, directory / name);
  });
  std::vector<std::string> doubtful;
  for (std::size_t index = 0; index < contents.size(); ++index) {
    const std::string& name = files.shards[index];
    const Content content = contents[index];
    if (content == Content::gone) continue;
    (content == Content::foreign ? doubtful : own.shards).push_back(name);
    real = real || content == Content::ours;
    if (content == Content::ours && name == format::backup_name(id)) {
      manifests.push_back(directory / name);
    }
  }
  if (!real) return {.boards = files.boards};
  if (doubtful.empty() || manifests.empty()) return own;
  FileNames named;
  add_named_files(context, manifests.front(), named);
  std::ranges::copy_if(doubtful, std::back_inserter(own.shards),
                       [&](const std::string& name) { return named.contains(name); });
  return own;
}

std::map<std::string, SaveFiles> list_own_saves(aio::Context& context, const Place& directory,
                                                const FileNames& vouched) {
  std::map<std::string, SaveFiles> saves = list_saves(context, directory);
  for (auto& [id, files] : saves) files = own_files(context, directory, id, files, vouched);
  std::erase_if(saves, [](const auto& save) { return save.second == SaveFiles{}; });
  return saves;
}

FileNames vouched_by_manifest(aio::Context& context, const Place& directory) {
  FileNames names;
  for (const auto& [id, files] : list_saves(context, directory)) {
    if (files.has_marker()) continue;
    if (own_files(context, directory, id, files).shards.size() == files.shards.size()) continue;
    add_named_files(context, manifest_path(directory), names);
    break;
  }
  return names;
}

bool has_own_manifest(aio::Context& context, const Place& directory) {
  const std::string head = read_manifest_start(context, directory, head_bytes).value_or("");
  if (format::looks_like_manifest(head)) return true;
  // Another writer of the format may space or order the members differently.
  if (head.starts_with(format::manifest_opening) &&
      format::matches_stamp(read_manifest_text(context, manifest_path(directory)))) {
    return true;
  }
  // Shards beside it show that a manifest is ours even when it is damaged past recognition.
  return std::ranges::any_of(list_own_saves(context, directory),
                             [](const auto& save) { return !save.second.shards.empty(); });
}

bool is_own_note(aio::Context& context, const Path& path) {
  const auto status = aio::status_if_present(context, path, aio::Links::keep);
  if (!status || status->type != aio::FileType::regular) return !status;
  const auto file = aio::File::open_if_present(context, path, aio::Access::read);
  const std::string head = file ? read_head(*file) : "";
  if (path.extension() == ".alive" || path.extension() == ".left") {
    return head.find_first_not_of(std::string_view("0123456789\0", 11)) == head.npos;
  }
  return is_blank(head, {}) || format::looks_like_note(head);
}

} // namespace dscheckpoint::store
