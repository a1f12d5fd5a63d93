// The spare manifest: writing it, checking it, and falling back on it.
#pragma once

#include "checkpoint/read/stored.hpp"

namespace dscheckpoint::checkpoint {

// Creates, syncs and closes a file that holds a manifest.
void write_manifest_copy(aio::Context& context, const aio::Path& path, std::string_view encoded,
                         bool read_back);

void check_backup(aio::Context& context, const Stored& stored); // throws what is wrong with it

struct Recovered {
  Stored stored;                             // it has no seal if manifest.json is not its source
  std::string seal;                          // the start of manifest.json, however damaged
  aio::Path source;                          // the file that the manifest was read from
  std::optional<Fault> fault;                // what is wrong with manifest.json
  std::optional<aio::FileStatus> unreadable; // manifest.json, if it cannot be read for its seal
};

// open_stored(), past the page cache. A manifest that is damaged, unreadable or lost is replaced by
// its spare, or by that of one of `copies`, where there is no doubt that it is the same save's.
Recovered open_or_recover(aio::Context& context, const aio::Path& directory,
                          const std::vector<aio::Path>& copies = {});

// The bytes of a sound manifest, with any change of line endings undone. Throws if the file holds
// anything else.
std::string read_manifest_copy(aio::Context& context, const aio::Path& path, Manifest& manifest);

} // namespace dscheckpoint::checkpoint
