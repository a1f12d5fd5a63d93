// The TensorSet of another program's file or folder.
#pragma once

#include "checkpoint/read/tensor_set.hpp"
#include "interop/foreign.hpp"

namespace dscheckpoint::interop {

using checkpoint::TensorSet;
using checkpoint::Wanted;

struct ForeignPath {
  store::Place path;
  std::optional<ForeignKind> kind; // none: a folder of safetensors files
};

// These concern only other programs' files.
struct OpenOptions {
  Unknown unknown = Unknown::opaque;
};

// Its manifest has the metadata, the state, and the tensors without their pieces.
std::unique_ptr<TensorSet> foreign_tensors(aio::Context& context, const ForeignPath& place,
                                           const OpenOptions& options);

// The same tensors, with the other files of a folder, as the contents of a save.
Contents open_contents(OpenFiles& files, const ForeignPath& place, const Unknown& unknown);

} // namespace dscheckpoint::interop
