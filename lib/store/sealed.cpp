#include "store/sealed.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/sealed.hpp"

#include <cerrno>

namespace dscheckpoint::store {
namespace {

// The own name goes first, as the path may then hold somebody else's file. It is tried once more,
// in case the file has just moved back to it.
template <class Find> auto find_sealed(const Place& directory, const SealedPart& part, Find find) {
  if (part.name.empty()) return find(sealed_path(directory, part));
  auto found = find(directory / part.name);
  if (!found) found = find(sealed_path(directory, part));
  return found ? found : find(directory / part.name);
}

// Tells which files belong to the checkpoint in a folder. It reads each manifest once.
class Owners {
public:
  explicit Owners(aio::Context& context) : context_(context) {}

  bool owns(const Place& folder, const std::string& path, bool is_outside) {
    if (path == format::manifest_name || format::parse_own_name(path)) {
      return read_stamp(context_, folder).value_or("").starts_with(format::manifest_opening);
    }
    const auto [known, is_new] = paths_.try_emplace(folder.path());
    try {
      if (const auto stored = is_new ? open_if_sealing(context_, folder) : std::nullopt) {
        known->second = format::sealed_paths(stored->manifest);
      }
    } catch (const Error& error) {
      // A user's rights often end at one folder or prefix.
      if (!is_outside || error.fault().os_code != EACCES) throw;
    }
    return known->second.contains(path);
  }

private:
  aio::Context& context_;
  std::map<Path, std::set<std::string>> paths_;
};

} // namespace

std::pair<Place, std::string> sealed_place(const Place& directory, const SealedPart& part) {
  if (!part.in_place) return {directory, part.path};
  const std::string name = to_utf8(directory.filename());
  if (!name.ends_with(format::seal_suffix)) {
    refuse("{} is a seal, so its name must end in {}", to_utf8(directory), format::seal_suffix);
  }
  // The seal of one file goes by its own name, so the two can be renamed together.
  const std::string file = name.substr(0, name.size() - format::seal_suffix.size());
  return {directory.parent_path(), file.empty() ? part.path : file};
}

Place sealed_path(const Place& directory, const SealedPart& part) {
  const auto [folder, path] = sealed_place(directory, part);
  return folder.is_local() ? Place(aio::path_below(folder, path)) : folder / from_utf8(path);
}

Place seal_path(const Place& sealed, bool is_folder) {
  return is_folder ? sealed / format::seal_suffix : Place(Path(sealed).concat(format::seal_suffix));
}

std::optional<Place> find_seal(aio::Context& context, const Place& sealed) {
  if (!sealed.is_local()) return std::nullopt;
  const auto status = aio::status_if_present(context, sealed);
  const Place seal = seal_path(sealed, status && status->type == aio::FileType::directory);
  constexpr std::size_t longest_name = 255;
  if (seal.filename().native().size() > longest_name) return std::nullopt;
  return aio::status_if_present(context, seal) ? std::optional(seal) : std::nullopt;
}

std::shared_ptr<Object> open_sealed(aio::Context& context, const Place& directory,
                                    const SealedPart& part, ReadHints hints) {
  return find_sealed(directory, part,
                     [&](const Place& path) { return open_object(context, path, hints); });
}

std::optional<ObjectStatus> sealed_status(aio::Context& context, const Place& directory,
                                          const SealedPart& part) {
  return find_sealed(directory, part,
                     [&](const Place& path) { return object_status(context, path); });
}

void check_no_other_owner(aio::Context& context, const Place& directory, const Manifest& manifest,
                          const std::optional<Stored>& replaced) {
  if (format::is_in_place(manifest)) return;
  const auto leaving =
      replaced ? format::sealed_paths(replaced->manifest) : std::set<std::string>();
  Owners owners(context);
  for (const std::string& path : format::sealed_paths(manifest)) {
    if (leaving.contains(path) || !open(context, directory)->status(path)) continue;
    Path home = directory;
    if (directory.is_local()) {
      aio::check(context.retrying([&] { return context.os().real_path(directory, home); }),
                 directory);
    }
    const Place file = Place(home) / from_utf8(path);
    std::string below = to_utf8(file.filename());
    // The parent of a bucket's root is no URL.
    for (Place folder = file.parent_path(); folder.is_local() == directory.is_local();
         folder = folder.parent_path()) {
      if (folder.path() != home && owners.owns(folder, below, below.size() > path.size())) {
        throw Error(
            Fault{.kind = ErrorKind::exists,
                  .cause = text("it belongs to the checkpoint {}", to_utf8(folder)),
                  .operation = "seal",
                  .path = to_utf8(file),
                  .advice = "Give the sealed file another path, or move that checkpoint away"});
      }
      if (folder.is_local() && aio::is_root(folder)) break;
      below = text("{}/{}", to_utf8(folder.filename()), below);
    }
  }
}

} // namespace dscheckpoint::store
