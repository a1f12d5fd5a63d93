// Reading a checkpoint's manifest, from any store.
#pragma once

#include "dscheckpoint/manifest.hpp"
#include "store/registry.hpp"

namespace dscheckpoint::store {

inline constexpr std::string_view damage_advice =
    "Use another copy of this checkpoint, or an earlier one";

// A committed checkpoint, as it was when its manifest was read.
struct Stored {
  Place directory;
  Manifest manifest;
  std::string stamp; // the manifest's first bytes, which hold its checksum and so identify it
  std::uint64_t manifest_bytes = 0;
};

Place manifest_path(const Place& directory);
Stored open_stored(aio::Context& context, const Place& directory, bool from_storage = false);
// For a command that can change other programs' files only on a disk. Throws ErrorKind::usage if
// `place` is an object in a bucket, or a prefix with objects and no checkpoint.
void refuse_plain_objects(aio::Context& context, const Place& place, std::string_view command);
// Returns the checkpoint only if it has sealed files, and its manifest is sound enough to say
// which.
std::optional<Stored> open_if_sealing(aio::Context& context, const Place& directory);
// Returns the stamp of the manifest that is there now, or nothing if there is no manifest.
std::optional<std::string> read_stamp(aio::Context& context, const Place& directory);
std::optional<std::string> read_manifest_start(aio::Context& context, const Place& directory,
                                               std::uint64_t most_bytes);

// A manifest or its backup, from storage. Empty if it is missing, or cannot be a manifest.
std::string read_manifest_text(aio::Context& context, const Place& path);
// The bytes of a sound one, with any change of line endings undone. Throws for anything else.
std::string read_manifest_copy(aio::Context& context, const Place& path, Manifest& manifest);

} // namespace dscheckpoint::store
