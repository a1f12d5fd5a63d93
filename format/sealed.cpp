#include "format/sealed.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "format/names.hpp"
#include "format/shard.hpp"

#include <algorithm>
#include <utility>

namespace dscheckpoint::format {
namespace {

// The copies in a pack tile its block in the order of `files`, so a repair can lay them out again.
void check_small_files(const Manifest& manifest) {
  std::map<std::uint64_t, std::uint64_t> filled; // the bytes so far, by the pack's index
  for (const FileInfo& file : manifest.files) {
    if (!is_small(file)) continue;
    const auto follows = [&](const Extent& copy) {
      std::uint64_t& end = filled[copy.shard];
      return copy.offset == std::exchange(end, end + copy.size_bytes);
    };
    if (!manifest.in_place || !file.sealed || !file.tensors.empty() || file.data.size() > 1 ||
        file.size_bytes > most_small_file_bytes || !std::ranges::all_of(file.data, follows)) {
      refuse("{} cannot be a small file of a seal", quote(file.path));
    }
  }
  for (const auto& [index, size_bytes] : filled) {
    const ShardInfo& pack = manifest.shards[index];
    if (pack.sealed || pack.parity || pack.xor_parity || pack.block_count != 1 ||
        size_bytes > most_pack_bytes ||
        pack.size_bytes != shard_header_bytes + round_up(size_bytes) + table_bytes(1)) {
      refuse("{} cannot be a pack of small files", pack.name);
    }
  }
}

} // namespace

std::uint64_t shard_file_bytes(const ShardInfo& shard) {
  return shard.size_bytes - (shard.sealed ? round_up(shard.sealed->size_bytes) : 0);
}

bool is_in_place(const Manifest& manifest) {
  return manifest.in_place || (!manifest.shards.empty() && manifest.shards.front().sealed &&
                               manifest.shards.front().sealed->in_place);
}

SealedPart whole_part(const FileInfo& file) {
  return {.path = file.path,
          .file_bytes = file.size_bytes,
          .size_bytes = file.size_bytes,
          .in_place = true};
}

std::vector<SealedPart> sealed_files(const Manifest& manifest) {
  std::vector<SealedPart> files;
  for (const ShardInfo& shard : manifest.shards) {
    if (shard.sealed && shard.sealed->offset == 0) files.push_back(*shard.sealed);
  }
  return files;
}

std::set<std::string> sealed_paths(const Manifest& manifest) {
  std::set<std::string> paths;
  for (const SealedPart& file : sealed_files(manifest)) paths.insert(file.path);
  return paths;
}

bool requires_sealed_files(std::string_view manifest_start) {
  const std::string_view start = manifest_start.substr(0, requires_bytes);
  return start.substr(0, start.find(']')).find(sealed_feature) != std::string_view::npos;
}

void check_sealed_parts(const Manifest& manifest) {
  check_small_files(manifest);
  std::map<std::string_view, std::uint64_t> sizes; // of the files whose parts are still to come
  for (const FileInfo& file : manifest.files) {
    if (file.sealed && !is_small(file)) sizes.emplace(file.path, file.size_bytes);
  }
  const SealedPart* before = nullptr; // if its file goes on
  for (const ShardInfo& shard : manifest.shards) {
    if (!shard.sealed && before == nullptr) continue;
    if (!shard.sealed) break;
    const SealedPart& part = *shard.sealed;
    const auto file = sizes.find(part.path);
    const bool follows = before == nullptr
                             ? part.offset == 0 && part.name == sealed_name(shard.name)
                             : part.offset == before->offset + before->size_bytes &&
                                   part.path == before->path && part.name == before->name;
    if (!part.in_place) check_sealed_path(part.path);
    if (!follows || part.in_place != is_in_place(manifest) || file == sizes.end() ||
        file->second != part.file_bytes || part.offset % limits::page_bytes != 0 ||
        !fits(part.offset, part.size_bytes, part.file_bytes) ||
        (part.size_bytes == 0 && part.file_bytes > 0) ||
        shard_file_bytes(shard) != shard_header_bytes + table_bytes(shard.block_count)) {
      refuse("{} is not the next part of the sealed file {}", shard.name, quote(part.path));
    }
    before = part.offset + part.size_bytes < part.file_bytes ? &part : nullptr;
    if (before == nullptr) sizes.erase(file);
  }
  if (!sizes.empty()) refuse("the sealed file {} lacks a part", quote(sizes.begin()->first));
}

} // namespace dscheckpoint::format
