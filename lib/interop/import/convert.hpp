// Torch, .npz and .npy files become tensors and state.
#pragma once

#include "interop/import/source_tree.hpp"
#include "interop/import/state_builder.hpp"

namespace dscheckpoint::interop {

// Writes one file's node to the tree. `prefix` starts the names of its tensors.
void convert_file(aio::Context& context, StateBuilder& out, const aio::Path& path,
                  const Region& file, ForeignKind kind, const std::string& prefix);

// Adds the tensors of `conversions`, and sets the state. A lone one is the state itself. Several,
// or one beside tensors that `contents` already has, become the members of a dictionary. With
// `in_group` it is always a dictionary, which takes the members of the other ranks too.
void convert_sources(OpenFiles& files, const std::vector<Conversion>& conversions,
                     Contents& contents, const Unknown& unknown, bool in_group = false);

// Has `write` give the one node of the state of `contents`, and warns of what it leaves opaque.
void build_state(OpenFiles& files, Contents& contents, const Unknown& unknown,
                 const std::function<void(StateBuilder&)>& write);

} // namespace dscheckpoint::interop
