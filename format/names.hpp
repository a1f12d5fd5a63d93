// The names of the files in a checkpoint directory and a run folder, and the rules for stored
// paths.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace dscheckpoint::format {

inline constexpr std::string_view manifest_name = "manifest.json";
// The folder of a seal has this name inside a folder, or is named as a file with this ending.
inline constexpr std::string_view seal_suffix = ".dscheckpoint-seal";
inline constexpr std::size_t id_digits = 32;

// What a file is to the save whose id its name starts with.
enum class Role {
  shard,      // or another file of data: a shard's parity, a sealed file, or the manifest backup
  starting,   // the marker, before it is locked
  pending,    // the marker of a save that may still commit; it becomes the manifest
  dead,       // the marker of a save that no longer can
  rendezvous, // the folder in which ranks meet; its id is that of their job
};

struct OwnFile {
  std::string_view id;
  Role role;
};

std::string shard_name(std::string_view id, std::uint64_t number);
std::string parity_name(std::string_view shard_name);
std::string sealed_name(std::string_view first_shard_name); // until the file gets its path
std::string backup_name(std::string_view id);
std::string rendezvous_name(std::string_view job_id, std::uint64_t serial);
std::string marker_name(std::string_view id, Role role);
std::optional<OwnFile> parse_own_name(std::string_view name);     // none for anybody else's file
std::optional<std::uint64_t> shard_number(std::string_view name); // none unless it is a shard
// Returns the rank that has saved a shard, or its parity or sealed file, in a group of this size.
std::uint32_t saving_rank(std::string_view name, std::uint32_t group_size);
std::optional<std::uint64_t> rendezvous_serial(std::string_view name);

// The empty file in a run folder that holds the run's ID starts with this.
inline constexpr std::string_view run_mark_prefix = "run-";

// The name under which a repair keeps the sealed file `name` beside the file that replaces it.
std::string kept_name(std::string_view name, unsigned number);
bool is_kept_name(std::string_view name);

// Whether the name is that of an export's or an adapter's work in progress, which a kill can leave.
bool is_unfinished_name(std::string_view name);

// Whether the name is one that the library gives to a seal, to a kept file, to temporary files, or
// to the bookkeeping of a run. Such entries come and go, so no seal covers them.
bool is_bookkeeping_name(std::string_view name);

std::string step_name(std::uint64_t step);
std::optional<std::uint64_t> parse_step_name(std::string_view name);

// An empty file in a run folder, which says that the folder of a step is being removed.
struct Tombstone {
  std::string id;
  std::uint64_t step;
};
std::string tombstone_name(const Tombstone& tombstone);
std::optional<Tombstone> parse_tombstone_name(std::string_view name);

// The name that a tensor has in the safetensors file `path`. Its stored name may be PATH:NAME.
inline std::string_view key_in_file(std::string_view tensor, std::string_view path) {
  const bool is_qualified = tensor.starts_with(path) && tensor.substr(path.size()).starts_with(':');
  return tensor.substr(is_qualified ? path.size() + 1 : 0);
}

// Refuses a path that is not relative, or has an empty, "." or ".." part, or a NUL.
void check_stored_path(std::string_view path);
void check_sealed_path(std::string_view path); // also one that a checkpoint's own file may have

} // namespace dscheckpoint::format
