// Finding a sealed file, which has either its own name or its path.
#pragma once

#include "store/manifest.hpp"

namespace dscheckpoint::store {

// The folder that the file's path starts from, and that path.
std::pair<Path, std::string> sealed_place(const Path& directory, const SealedPart& part);
Path sealed_path(const Path& directory, const SealedPart& part);

// Where the seal of a folder or of a file belongs.
Path seal_path(const Path& sealed, bool is_folder);
// That, if it is there. The file itself may be lost.
std::optional<Path> find_seal(aio::Context& context, const Path& sealed);

// Null, and none, if it is missing.
std::shared_ptr<Object> open_sealed(aio::Context& context, const Path& directory,
                                    const SealedPart& part, ReadHints hints);
std::optional<ObjectStatus> sealed_status(aio::Context& context, const Path& directory,
                                          const SealedPart& part);

} // namespace dscheckpoint::store
