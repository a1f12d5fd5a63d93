// Finding a sealed file, which has either its own name or its path.
#pragma once

#include "store/manifest.hpp"

namespace dscheckpoint::store {

Path sealed_path(const Path& directory, const SealedPart& part);

// Null, and none, if it is missing.
std::shared_ptr<Object> open_sealed(aio::Context& context, const Path& directory,
                                    const SealedPart& part, ReadHints hints);
std::optional<ObjectStatus> sealed_status(aio::Context& context, const Path& directory,
                                          const SealedPart& part);

} // namespace dscheckpoint::store
