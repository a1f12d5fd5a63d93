// The one way to open a path for its values.
//
// open() decides what a path holds: one of our checkpoints, or another program's file or folder. It
// returns a TensorSet that checks every checksum which covers those bytes: the checkpoint's own, a
// zip entry's CRC, the blocks of a cover (interop/cover), and a hash that a download has recorded.
#pragma once

#include "interop/open/foreign_tensors.hpp"

namespace dscheckpoint::interop {

// `path` has been through store::locate(). Reads no tensor.
std::unique_ptr<TensorSet> open(aio::Context& context, const store::Place& path,
                                const OpenOptions& options);
// The same for a path as the user typed it, behind the public Reader.
Reader open_reader(const aio::Path& typed, const IoOptions& io, const OpenOptions& options);

// The other program's tensors that `path` stands for: a file, a folder of safetensors files or of
// DCP, or the torch weights in a model's folder. None if it is to be opened as a checkpoint of
// ours.
std::optional<ForeignPath> find_foreign(aio::Context& context, const store::Place& path);

// Other programs write a manifest.json too, so that name alone does not make a checkpoint.
bool starts_like_manifest(aio::Context& context, const store::Place& folder);
// The format of something that the user named and that is no folder. Throws if it has none.
ForeignKind named_file_kind(aio::Context& context, const store::Place& path);

} // namespace dscheckpoint::interop
