// Other programs' checkpoint files: telling them apart, checking them, and reading their tensors.
#pragma once

#include "interop/import/source_file.hpp"

namespace dscheckpoint::interop {

enum class ForeignKind {
  torch,
  torch_legacy, // the formats before torch 1.6
  npz,
  npy,
  safetensors,
  sharded_set, // an index of safetensors or torch files
  gguf,        // with the other parts of a split file
  hub_file,    // any other file whose hash a Hugging Face cache or download has recorded
  // These are folders.
  dcp,
  orbax,
  trainer,
  deepspeed,
};

std::string_view to_string(ForeignKind kind); // as docs/auditing.md has them
bool has_readable_tensors(ForeignKind kind);
bool is_folder_kind(ForeignKind kind);

// What becomes of a pickled value that a state cannot hold.
struct Unknown {
  enum Policy {
    refused,
    opaque,
    inspected, // as `opaque`, and placeholders such as ZeRO-3's are not refused either
  };
  Unknown(Policy chosen) : policy(chosen) {} // NOLINT(*-explicit-*)

  Policy policy;
  bool is_quiet = false; // no warning tells of the values that are left opaque
  // Whether the process that loads the state can rebuild instances of the class with this full
  // name. It must answer alike each time. Without it, the state is converted for a later load.
  std::function<bool(std::string_view)> knows_class;
};

// Whether the name says that a file is one, so that it counts even if its content is wrecked.
bool has_foreign_name(std::string_view file_name);

// What a regular file is, or was before it was damaged, by its name and its first and last bytes.
// None for a file that is something else, as many a .bin is. Content that leaves no doubt is
// recognised under any name. Throws if the file cannot be read.
std::optional<ForeignKind> recognise_foreign(aio::Context& context, const aio::Path& path);

// The format of a file that is none of those, but probably a model's all the same. Empty if not.
std::string_view recognise_unchecked(const Region& file, std::string_view name);

// What a folder with these sorted entries is, and whether its check covers one of them.
std::optional<ForeignKind> recognise_folder(aio::Context& context, const aio::Path& folder,
                                            const std::vector<std::string>& names);
bool covers_entry(ForeignKind folder_kind, std::string_view name);

struct ForeignReport {
  ForeignKind kind = ForeignKind::torch;
  bool checksummed =
      false; // a CRC or a hash covers every tensor; else the check is of structure only
  std::vector<Fault> faults; // every one found; `files` holds the names of zip entries
  std::uint64_t tensor_count = 0;
  std::uint64_t size_bytes = 0;    // of the file, or of the index and its members
  std::uint64_t bytes_checked = 0; // compared with a CRC
  std::vector<aio::Path> members;  // the files that an index names, missing ones too
  std::string unchecked; // why a part of it could not be checked at all, such as an unknown type
};

enum class Reading {
  everything, // which also finds what storage cannot deliver
  checkable,  // only structure, and what has a checksum
};

// Reads a file, a set or a folder, past the page cache, and goes on after a fault. What is wrong
// with it, or with reading it, is reported. Only a cancellation is thrown.
ForeignReport check_foreign(aio::Context& context, const aio::Path& path, ForeignKind kind,
                            Reading reading = Reading::everything);

// The files that an index names, without checking them. Throws if the index is malformed.
std::vector<aio::Path> set_members(aio::Context& context, const aio::Path& index);

// The tensors, aliases and state of a file or set, named as a save would name them, row-major and
// little-endian. `files` must outlive the result. Any Data may be read at any offset, from any
// thread; rising offsets are the fastest. Throws ErrorKind::usage for what cannot be represented.
Contents open_foreign(OpenFiles& files, const aio::Path& path, ForeignKind kind,
                      const Unknown& unknown);

// What a save of this folder would store.
Contents open_folder(OpenFiles& files, const aio::Path& folder);

} // namespace dscheckpoint::interop
