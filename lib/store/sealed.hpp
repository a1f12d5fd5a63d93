// Finding a sealed file, which has either its own name or its path.
#pragma once

#include "store/manifest.hpp"

namespace dscheckpoint::store {

// The folder that the file's path starts from, and that path.
std::pair<Place, std::string> sealed_place(const Place& directory, const SealedPart& part);
Place sealed_path(const Place& directory, const SealedPart& part);

// Where the seal of a folder or of a file belongs.
Place seal_path(const Place& sealed, bool is_folder);
// That, if it is there. The file itself may be lost.
std::optional<Place> find_seal(aio::Context& context, const Place& sealed);

// Null, and none, if it is missing.
std::shared_ptr<Object> open_sealed(aio::Context& context, const Place& directory,
                                    const SealedPart& part, ReadHints hints);
std::optional<ObjectStatus> sealed_status(aio::Context& context, const Place& directory,
                                          const SealedPart& part);

// Throws ErrorKind::exists if a sealed file of `manifest` would replace a file of another
// checkpoint, which may lie in a folder inside `directory` or in one around it.
void check_no_other_owner(aio::Context& context, const Place& directory, const Manifest& manifest,
                          const std::optional<Stored>& replaced);

} // namespace dscheckpoint::store
