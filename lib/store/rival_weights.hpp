// The file names between which transformers, peft, diffusers and Accelerate choose in a folder.
//
// One model's weights can be a whole file, or an index with numbered shards, and either can be in
// safetensors or in torch's format. The loaders disagree on which form they prefer, and none says
// which it took. So a write must not leave an older form, a *rival*, beside the one that it writes.
#pragma once

#include "store/manifest.hpp"

#include <set>

namespace dscheckpoint::store {

// Whether a loader looks for a model's weights under this file name without being told it.
bool is_usual_weights_name(std::string_view name);
// Whether the file name is that of a sharded set's index.
bool is_weights_index(std::string_view name);

// Throws ErrorKind::exists if `folder` holds a rival of one of the `written` files. Paths are
// relative to `folder`, with '/' between their parts. `is_harmless`, if set, can excuse a rival,
// such as one that the write removes.
void check_no_rival_weights(aio::Context& context, const aio::Path& folder,
                            const std::set<std::string>& written, std::string_view operation,
                            const std::function<bool(const std::string& path)>& is_harmless);

// The same for the sealed files of a save. Those of the `replaced` checkpoint go with it, and so
// are no rivals.
void check_no_rivals(aio::Context& context, const Place& directory, const Manifest& manifest,
                     const std::optional<Stored>& replaced);

} // namespace dscheckpoint::store
