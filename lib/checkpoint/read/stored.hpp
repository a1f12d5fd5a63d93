// Reading a checkpoint directory: its manifest, and the files that saves have left in it.
#pragma once

#include "aio/file.hpp"
#include "dscheckpoint/manifest.hpp"

#include <map>
#include <set>

namespace dscheckpoint::checkpoint {

inline constexpr std::string_view damage_advice =
    "Use another copy of this checkpoint, or an earlier one";

// A committed checkpoint, as it was when its manifest was read.
struct Stored {
  aio::Path directory;
  Manifest manifest;
  std::string seal; // the manifest's first bytes, which hold its checksum
  std::uint64_t manifest_bytes = 0;
};

aio::Path manifest_path(const aio::Path& directory);
Stored open_stored(aio::Context& context, const aio::Path& directory, bool past_cache = false);
// The first bytes of the manifest that is there now; none if there is none.
std::optional<std::string> read_seal(aio::Context& context, const aio::Path& directory);
std::optional<std::string> read_manifest_start(aio::Context& context, const aio::Path& directory,
                                               std::uint64_t most_bytes);

// The files with the names that one save gives. ownership.hpp says which of them it wrote.
struct SaveFiles {
  std::vector<std::string> shards;
  std::vector<std::string> rendezvous; // only where the id is a job's
  bool starting = false;
  bool pending = false;
  bool dead = false;

  bool operator==(const SaveFiles&) const = default;
};

std::map<std::string, SaveFiles> list_saves(aio::Context& context, const aio::Path& directory);

bool is_committed_save(aio::Context& context, const aio::Path& directory, std::string_view id);

// Whether a process holds the marker's lock, or the file system cannot tell. It is only a hint.
bool may_be_running(aio::Context& context, const aio::Path& marker);

// Runs `work`, which clears away old files, and turns its Error into a warning.
void tidying(aio::Context& context, const std::function<void()>& work);

// A job's rendezvous from one on. Even one that nobody is in may hold news for a rank yet to come.
struct Spared {
  std::string job_id;
  std::uint64_t first_serial = 0;

  [[nodiscard]] bool covers(std::string_view rendezvous_name) const;
};

// Removes the files of saves whose process is gone, and warns of what it cannot remove. Each such
// save is first made unable to commit, so a wrong guess costs it an error and harms nothing.
void clear_abandoned(aio::Context& context, const aio::Path& directory, std::string_view own_id,
                     const Spared& spared = {});
// The same, for only those saves that are unable to commit already.
void clear_dead(aio::Context& context, const aio::Path& directory);

// Returns whether all of them are gone.
bool discard_shards(aio::Context& context, const aio::Path& directory, const SaveFiles& files);

// Removes the shards of earlier generations, if the manifest is still the one with `seal`, which
// must be durable. Otherwise the later save that replaced it does so. Failures are warnings.
// `vouched` is as for own_files().
void clear_replaced(aio::Context& context, const aio::Path& directory, std::string_view own_id,
                    std::string_view seal, const std::set<std::string, std::less<>>& vouched = {});

} // namespace dscheckpoint::checkpoint
