#include "store/sealed_scope.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/sealed.hpp"
#include "store/file/ownership.hpp"
#include "store/file/publishing.hpp"

#include <algorithm>

namespace dscheckpoint::store {
namespace {

// A seal that was never committed covers nothing. One that has lost its manifest still counts,
// because checking it reports that damage.
bool is_committed_seal(aio::Context& context, const Place& seal) {
  const auto status = aio::status_if_present(context, seal);
  if (!status || status->type != aio::FileType::directory) return false;
  try {
    return read_stamp(context, seal) ||
           std::ranges::any_of(commits(context, seal)->saves(), &SaveTrace::committed);
  } catch (const aio::OsError& error) {
    if (error.cause() != aio::Cause::permission) throw;
    return true; // another user's private seal
  }
}

// The entries of `folder` that have a seal beside them. The folder's own seal gives "".
std::set<std::string> seal_subjects(aio::Context& context, const Path& folder,
                                    const std::vector<std::string>& names) {
  std::set<std::string> subjects;
  for (const std::string& name : names) {
    if (name.ends_with(format::seal_suffix) &&
        is_committed_seal(context, Place(folder / from_utf8(name)))) {
      subjects.insert(name.substr(0, name.size() - format::seal_suffix.size()));
    }
  }
  return subjects;
}

// Empty if there is no such folder, as when a run has just deleted a step.
std::vector<std::string> names_if_present(aio::Context& context, const Path& folder) {
  try {
    return aio::list_directory(context, folder);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupted) throw;
    const auto status = aio::status_if_present(context, folder);
    if (status && status->type == aio::FileType::directory) throw;
    return {};
  }
}

bool is_checkpoints_name(std::string_view name) {
  return name == format::manifest_name || format::parse_own_name(name);
}

void add_seal_contents(aio::Context& context, const Path& path, const std::string& name,
                       SealContents& contents) {
  context.poll();
  const auto own = aio::status_if_present(context, path, aio::Links::keep);
  const bool is_link = own && own->type == aio::FileType::link;
  const auto status = is_link ? aio::status_if_present(context, path) : own;
  if (status && status->type == aio::FileType::regular) {
    contents.files[name] = *status;
    return check_limit("the file count", contents.files.size(), limits::max_files);
  }
  if (!status || status->type != aio::FileType::directory || (is_link && !name.empty())) {
    if (own) contents.unsupported.push_back(path);
    return;
  }
  const std::vector<std::string> names = names_if_present(context, path);
  const std::set<std::string> sealed = seal_subjects(context, path, names);
  const bool has_checkpoint = holds_checkpoint(context, path, names);
  if (!name.empty() && (sealed.contains("") || has_checkpoint)) {
    return contents.inner.push_back(path);
  }
  std::set<std::string> entries(names.begin(), names.end());
  entries.insert(sealed.upper_bound(""), sealed.end()); // a sealed file may be lost
  for (const std::string& entry : entries) {
    if (format::is_bookkeeping_name(entry) || (has_checkpoint && is_checkpoints_name(entry)))
      continue;
    if (sealed.contains(entry)) {
      contents.inner.push_back(path / from_utf8(entry));
    } else {
      add_seal_contents(context, path / from_utf8(entry),
                        name.empty() ? entry : text("{}/{}", name, entry), contents);
    }
  }
  // A checkpoint has been saved into the sealed folder itself.
  if (const auto stored = has_checkpoint ? open_if_sealing(context, Place(path)) : std::nullopt) {
    for (const SealedPart& file : format::sealed_files(stored->manifest))
      contents.files.erase(file.path);
  }
}

} // namespace

bool holds_checkpoint(aio::Context& context, const Path& folder,
                      const std::vector<std::string>& names) {
  // Ranks that resume meet in the folder of their run, which is no checkpoint.
  const auto has_files = [](const auto& save) {
    const SaveFiles& files = save.second;
    return files.has_marker() || !files.shards.empty();
  };
  if (std::ranges::any_of(
          names, [](const auto& name) { return format::parse_own_name(name).has_value(); })) {
    // Damage can leave shards unrecognisable, and they must not then be passed over.
    const bool has_shard = std::ranges::any_of(
        names, [](const auto& name) { return format::shard_number(name).has_value(); });
    const Place place(folder);
    if (has_shard ||
        (place.is_local() ? std::ranges::any_of(list_own_saves(context, place), has_files)
                          : !commits(context, place)->saves().empty())) {
      return true;
    }
  }
  return std::ranges::find(names, format::manifest_name) != names.end() &&
         read_stamp(context, Place(folder)).value_or("").starts_with(format::manifest_opening);
}

SealContents list_seal_contents(aio::Context& context, const Path& path) {
  SealContents contents;
  add_seal_contents(context, path, "", contents);
  return contents;
}

SealScope::SealScope(aio::Context& context, const Stored& stored) : context_(context) {
  if (!format::is_in_place(stored.manifest) || stored.directory.filename() != format::seal_suffix ||
      !stored.directory.is_local()) {
    return;
  }
  root_ = aio::parent_directory(stored.directory);
  for (const FileInfo& file : stored.manifest.files) {
    const std::size_t start = file.path.rfind('/') + 1;
    if (start > 0 && format::shard_number(std::string_view(file.path).substr(start))) {
      listed_checkpoints_.insert(file.path.substr(0, start));
    }
  }
}

const SealScope::Folder& SealScope::look_at(const std::string& folder) {
  if (const auto known = folders_.find(folder); known != folders_.end()) return known->second;
  const Path path = folder.empty()
                        ? root_.value()
                        : aio::path_below(root_.value(), folder.substr(0, folder.size() - 1));
  Folder found;
  try {
    std::vector<std::string> names = names_if_present(context_, path);
    if (folder.empty()) std::erase(names, format::seal_suffix); // that is this seal
    found.files_with_seals = seal_subjects(context_, path, names);
    found.has_seal = found.files_with_seals.contains("");
    found.has_checkpoint = holds_checkpoint(context_, path, names);
    if (found.has_checkpoint) {
      found.checkpoint_files = format::sealed_paths(open_stored(context_, Place(path)).manifest);
    }
  } catch (const Error& error) {
    // The entries in a folder that this user may not list still count. What is wrong with a
    // checkpoint shows when that checkpoint is checked.
    const auto* refusal = dynamic_cast<const aio::OsError*>(&error);
    const bool is_forbidden = refusal != nullptr && refusal->cause() == aio::Cause::permission;
    const bool failed = error.kind() == ErrorKind::io || error.kind() == ErrorKind::interrupted;
    if (failed && !is_forbidden) throw;
  }
  return folders_[folder] = std::move(found);
}

bool SealScope::covers(const std::string& path) {
  if (!root_) return true;
  for (std::size_t start = 0; start < path.size();) {
    const std::size_t end = std::min(path.find('/', start), path.size());
    const std::string above = path.substr(0, start);
    const std::string name = path.substr(start, end - start);
    const Folder& folder = look_at(above);
    if (format::is_bookkeeping_name(name) || folder.has_seal ||
        folder.files_with_seals.contains(name)) {
      return false;
    }
    const bool was_checkpoint = listed_checkpoints_.contains(above);
    if ((was_checkpoint || folder.has_checkpoint) && is_checkpoints_name(name)) return false;
    if (folder.checkpoint_files && folder.checkpoint_files->contains(path.substr(start))) {
      return false;
    }
    // Any other file in that folder may have been a sealed file of the checkpoint that was listed.
    if (was_checkpoint && ((folder.has_checkpoint && !folder.checkpoint_files) ||
                           !object_status(context_, Place(aio::path_below(*root_, path))))) {
      return false;
    }
    start = end + 1;
  }
  return true;
}

} // namespace dscheckpoint::store
