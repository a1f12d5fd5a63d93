#include "store/sealed.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "format/names.hpp"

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

} // namespace dscheckpoint::store
