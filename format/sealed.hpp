// Sealed files: ordinary files in a checkpoint's folder that hold the blocks of some shards.
#pragma once

#include "dscheckpoint/manifest.hpp"

#include <set>
#include <string_view>

namespace dscheckpoint::format {

inline constexpr std::string_view sealed_feature = "sealed-files";
inline constexpr std::string_view in_place_feature = "sealed-in-place";
inline constexpr std::string_view small_files_feature = "small-files";

// The limits for a small file of a seal, and for the copies that one pack holds. A pack is a shard
// whose one raw block consists of such copies.
inline constexpr std::uint64_t most_small_file_bytes = std::uint64_t{32} << 10;
inline constexpr std::uint64_t most_pack_bytes = std::uint64_t{4} << 20;

bool is_in_place(const Manifest& manifest); // whether it is a seal's
// Whether the file is covered by its own `checksum` and not by shards.
inline bool is_small(const FileInfo& file) { return file.checksum.has_value(); }
// Describes a whole file of a seal for the functions that find sealed files. It has no `name`.
SealedPart whole_part(const FileInfo& file);

// The size of the file that has the shard's name.
std::uint64_t shard_file_bytes(const ShardInfo& shard);
// The first part of each sealed file. The others follow it in the manifest's shards.
std::vector<SealedPart> sealed_files(const Manifest& manifest);
std::set<std::string> sealed_paths(const Manifest& manifest);

// Whether a manifest has any, by this many of its first bytes.
inline constexpr std::size_t requires_bytes = 256;
bool requires_sealed_files(std::string_view manifest_start);

// Refuses parts that do not tile their files, and files that are not those marked as sealed. It
// also checks small files and their packs.
void check_sealed_parts(const Manifest& manifest);

} // namespace dscheckpoint::format
