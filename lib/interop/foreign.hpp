// Other programs' checkpoint files: telling them apart, checking them, and reading their tensors.
#pragma once

#include "interop/import/source_file.hpp"

namespace dscheckpoint::interop {

enum class ForeignKind {
  torch,
  torch_legacy, // the format before torch 1.6, which is checked and not converted
  npz,
  npy,
  safetensors,
  sharded_set, // an index of safetensors or torch files
};

// "torch", "torch-legacy", "npz", "npy", "safetensors" or "sharded-set"
std::string_view to_string(ForeignKind kind);

// Whether a file of this name may be one. It spares a walk from opening every file.
bool has_foreign_name(std::string_view file_name);

// What a regular file is, or was before it was damaged, by its name and its first and last bytes.
// None for a file that is something else, as many a .bin is. Content that leaves no doubt is
// recognised under any name. Throws if the file cannot be read.
std::optional<ForeignKind> recognise_foreign(aio::Context& context, const aio::Path& path);

struct ForeignReport {
  ForeignKind kind = ForeignKind::torch;
  bool checksummed = false;  // a CRC covers every tensor; else the check is of structure only
  std::vector<Fault> faults; // every one found; `files` holds the names of zip entries
  std::uint64_t tensor_count = 0;
  std::uint64_t size_bytes = 0;    // of the file, or of the index and its members
  std::uint64_t bytes_checked = 0; // compared with a CRC
  std::vector<aio::Path> members;  // the files that an index names, missing ones too
};

// Reads all of a file or set, past the page cache, and goes on after a fault. What is wrong with
// it, or with reading it, is reported. Only a cancellation is thrown.
ForeignReport check_foreign(aio::Context& context, const aio::Path& path, ForeignKind kind);

// The files that an index names, without checking them. Throws if the index is malformed.
std::vector<aio::Path> set_members(aio::Context& context, const aio::Path& index);

// The tensors, aliases and state of a file or set, named as a save would name them, row-major and
// little-endian. `files` must outlive the result. Any Data may be read at any offset, from any
// thread; rising offsets are the fastest. Throws ErrorKind::usage for what cannot be represented.
Contents open_foreign(OpenFiles& files, const aio::Path& path, ForeignKind kind);

// What a save of this folder would store.
Contents open_folder(OpenFiles& files, const aio::Path& folder);

} // namespace dscheckpoint::interop
