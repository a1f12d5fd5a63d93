// Sealed files: ordinary files in a checkpoint's folder that hold the blocks of some shards.
#pragma once

#include "dscheckpoint/manifest.hpp"

#include <string_view>

namespace dscheckpoint::format {

inline constexpr std::string_view sealed_feature = "sealed-files";
inline constexpr std::string_view in_place_feature = "sealed-in-place";

bool is_in_place(const Manifest& manifest); // whether it is a seal's

// The size of the file that has the shard's name.
std::uint64_t shard_file_bytes(const ShardInfo& shard);
// The first part of each sealed file. The others follow it in the manifest's shards.
std::vector<SealedPart> sealed_files(const Manifest& manifest);

// Whether a manifest has any, by this many of its first bytes.
inline constexpr std::size_t requires_bytes = 256;
bool requires_sealed_files(std::string_view manifest_start);

// Refuses parts that do not tile their files, and files that are not those marked as sealed.
void check_sealed_parts(const Manifest& manifest);

} // namespace dscheckpoint::format
