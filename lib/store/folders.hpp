// Operations on a whole folder, with whatever is in it. Each is atomic and durable. The paths must
// be those of files, and not URLs.
#pragma once

#include "store/object.hpp"

namespace dscheckpoint::store {

// `to` must be free. It must also lie beside `from`, since a power cut can keep one half of a
// rename between folders.
void rename_folder(aio::Context& context, const Path& from, const Path& to);
void remove_folder(aio::Context& context, const Path& folder);
// `fill` creates a folder at the hidden path that it is given, and frees the name `folder`.
void build_folder(aio::Context& context, const Path& folder,
                  const std::function<void(const Path&)>& fill);
// Removes what killed calls of the last two have left in `parent`.
void clear_unfinished_folders(aio::Context& context, const Path& parent);

} // namespace dscheckpoint::store
