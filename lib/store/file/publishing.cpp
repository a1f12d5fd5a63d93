#include "store/file/publishing.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "format/sealed.hpp"
#include "store/sealed.hpp"

#include <set>

namespace dscheckpoint::store {
namespace {

using Folders = std::set<Path, std::greater<>>; // a folder comes before those around it

// The folders that lead from `directory` to a file, outermost first.
std::vector<Path> folders_above(const Path& directory, std::string_view path) {
  std::vector<Path> folders;
  for (std::size_t end = path.find('/'); end != path.npos; end = path.find('/', end + 1)) {
    folders.push_back(aio::path_below(directory, path.substr(0, end)));
  }
  return folders;
}

std::optional<aio::FileType> type_at(aio::Context& context, const Path& path) {
  const auto status = aio::status_if_present(context, path, aio::Links::keep);
  return status ? std::optional(status->type) : std::nullopt;
}

[[noreturn]] void refuse_in_the_way(const Path& path, std::string cause, std::string advice) {
  throw Error(Fault{.kind = ErrorKind::exists,
                    .cause = std::move(cause),
                    .operation = "seal",
                    .path = to_utf8(path),
                    .advice = std::move(advice)});
}

std::pair<Place, std::string> place_of(const Place& directory, const SealedPart& file) {
  auto place = sealed_place(directory, file);
  if (place.first.empty()) place.first = Place(".");
  return place;
}

bool is_nested(const SealedPart& file) {
  return file.in_place || file.path.find('/') != std::string::npos;
}

bool are_one_file(aio::Context& context, const Path& one, const Path& other) {
  const auto first = aio::status_if_present(context, one, aio::Links::keep);
  const auto second = aio::status_if_present(context, other, aio::Links::keep);
  return first && second && aio::same_file(*first, *second);
}

void remove_file(aio::Context& context, const Path& path) {
  const aio::Status status = context.retrying([&] { return context.os().remove(path); });
  if (status.cause != aio::Cause::not_found) aio::check(status, path);
}

// A power cut can keep one half of a rename between folders. So a file gets its new name first, and
// loses the old one once that is durable. Returns false if the file system has no links.
bool add_name(aio::Context& context, const Path& file, const Path& name) {
  return context.retrying([&] { return context.os().link(file, name); }).ok() ||
         are_one_file(context, file, name);
}

// Two processes that copy the same step both publish it, so a step that fails may just have been
// taken by the other one.
void unless_done(const std::function<void()>& step, const std::function<bool()>& is_done) {
  try {
    step();
  } catch (const aio::OsError& error) {
    const bool is_race =
        error.cause() == aio::Cause::not_found || error.cause() == aio::Cause::exists;
    if (!is_race || !is_done()) throw;
  }
}

void rename_to_path(aio::Context& context, const Path& own, const Path& place) {
  unless_done([&] { aio::rename_checked(context, own, place, true); },
              [&] { return !type_at(context, own) && type_at(context, place); });
}

void link_into_folder(aio::Context& context, const Place& directory, const SealedPart& file) {
  const Path own = directory / file.name;
  const auto [root, path] = place_of(directory, file);
  const Path place = aio::path_below(root, path);
  // In this order of looks, a file that another process has just published is never removed.
  const auto there = aio::status_if_present(context, place, aio::Links::keep);
  const auto ours = aio::status_if_present(context, own, aio::Links::keep);
  if (!ours || (there && aio::same_file(*ours, *there))) return;
  if (there) {
    aio::sync_directory(context, directory); // a repair has only just given it its own name
    remove_file(context, place);
  }
  if (add_name(context, own, place)) return;
  for (const Path& folder : folders_above(root, path)) {
    aio::sync_directory(context, aio::parent_directory(folder));
  }
  rename_to_path(context, own, place);
}

// Returns whether the file is still at its path, and ours to remove there.
bool take_own_name(aio::Context& context, const Place& directory, const SealedPart& file) {
  const Path own = directory / file.name;
  const Path place = aio::path_below(directory, file.path);
  // While the file has its own name, any other file at its path is somebody else's.
  if (type_at(context, own)) return are_one_file(context, own, place);
  if (type_at(context, place).value_or(aio::FileType::directory) == aio::FileType::directory) {
    return false;
  }
  if (is_nested(file) && add_name(context, place, own)) return true;
  aio::rename_checked(context, place, own, false);
  return false;
}

// A failure is an error, since nothing would show later that the folder is ours.
void remove_or_sync(aio::Context& context, const Path& folder) {
  if (!aio::list_directory(context, folder).empty()) return aio::sync_directory(context, folder);
  const aio::Status status =
      context.retrying([&] { return context.os().remove_directory(folder); });
  if (status.cause != aio::Cause::not_found) aio::check(status, folder);
}

} // namespace

void check_publishable(aio::Context& context, const Place& directory, std::string_view path,
                       bool replace) {
  constexpr const char* advice = "Move it away, or give the sealed file another path";
  // A link would lead out of the checkpoint.
  for (const Path& folder : folders_above(directory, path)) {
    if (type_at(context, folder).value_or(aio::FileType::directory) != aio::FileType::directory) {
      refuse_in_the_way(folder, text("it is no folder, and {} lies in it", quote(path)), advice);
    }
  }
  const Path place = aio::path_below(directory, path);
  const std::optional<aio::FileType> type = type_at(context, place);
  if (type == aio::FileType::directory) refuse_in_the_way(place, "it is a folder", advice);
  if (type && !replace) {
    refuse_in_the_way(place, "a sealed file would replace it", "Move it away, or ask to overwrite");
  }
}

void publish_files(aio::Context& context, const Place& directory, const Manifest& manifest) {
  Folders folders{directory};
  std::vector<Path> linked;
  for (const SealedPart& file : format::sealed_files(manifest)) {
    const Path own = directory / file.name;
    const auto [root, path] = place_of(directory, file);
    // A killed repair may have given it its path, but it keeps its own name until that is durable.
    if (file.in_place && !type_at(context, own)) continue;
    check_publishable(context, root, path, true);
    folders.insert(root);
    for (const Path& folder : folders_above(root, path)) {
      if (folders.insert(folder).second && !type_at(context, folder)) {
        unless_done([&] { aio::make_directory(context, folder); },
                    [&] { return type_at(context, folder) == aio::FileType::directory; });
      }
    }
    if (!type_at(context, own)) continue;
    const Path place = aio::path_below(root, path);
    if (is_nested(file)) link_into_folder(context, directory, file);
    if (is_nested(file) || are_one_file(context, own, place)) {
      linked.push_back(own);
    } else {
      rename_to_path(context, own, place);
    }
  }
  for (const Path& folder : folders) aio::sync_directory(context, folder);
  for (const Path& own : linked) aio::discard_file(context, own);
}

void retract_files(aio::Context& context, const Place& directory, const Manifest& manifest) {
  const std::vector<SealedPart> files = format::sealed_files(manifest);
  if (files.empty()) return;
  Folders folders;
  const auto retract = [&](bool nested) {
    std::vector<Path> linked;
    for (const SealedPart& file : files) {
      if (is_nested(file) != nested) continue;
      bool reachable = true;
      for (const Path& folder : folders_above(directory, file.path)) {
        reachable = reachable && type_at(context, folder) == aio::FileType::directory;
        if (reachable) folders.insert(folder);
      }
      if (reachable && take_own_name(context, directory, file)) {
        linked.push_back(aio::path_below(directory, file.path));
      }
    }
    if (!linked.empty()) aio::sync_directory(context, directory);
    for (const Path& place : linked) remove_file(context, place);
  };
  retract(true);
  for (const Path& folder : folders) remove_or_sync(context, folder);
  retract(false);
  aio::sync_directory(context, directory);
}

} // namespace dscheckpoint::store
