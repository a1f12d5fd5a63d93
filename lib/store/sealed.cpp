#include "store/sealed.hpp"

#include "aio/paths.hpp"

namespace dscheckpoint::store {
namespace {

// The own name goes first, as the path may then hold somebody else's file. It is tried once more,
// in case the file has just moved back to it.
template <class Find> auto find_sealed(const Path& directory, const SealedPart& part, Find find) {
  auto found = find(directory / part.name);
  if (!found) found = find(sealed_path(directory, part));
  return found ? found : find(directory / part.name);
}

} // namespace

Path sealed_path(const Path& directory, const SealedPart& part) {
  return aio::path_below(directory, part.path);
}

std::shared_ptr<Object> open_sealed(aio::Context& context, const Path& directory,
                                    const SealedPart& part, ReadHints hints) {
  return find_sealed(directory, part,
                     [&](const Path& path) { return open_object(context, path, hints); });
}

std::optional<ObjectStatus> sealed_status(aio::Context& context, const Path& directory,
                                          const SealedPart& part) {
  return find_sealed(directory, part,
                     [&](const Path& path) { return object_status(context, path); });
}

} // namespace dscheckpoint::store
