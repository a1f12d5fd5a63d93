// Sealed files of a checkpoint that somebody has edited, such as the config.json of a Trainer's
// step.
#pragma once

#include "store/manifest.hpp"

namespace dscheckpoint::checkpoint {

// Throws ErrorKind::usage, with the command that accepts them, if edits are all that is wrong with
// the checkpoint. A .json file that no longer parses is damaged, and not edited.
void refuse_edited(aio::Context& context, const store::Place& directory);

// Saves the checkpoint again in place, with its sealed files as they are now. A file with tensors
// and everything in the shards must be intact. Returns none if nothing differs.
std::optional<SaveResult> accept_edits(aio::Context& context, const store::Place& directory,
                                       std::optional<double> parity);

} // namespace dscheckpoint::checkpoint
