#include "format/sealed.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "format/names.hpp"
#include "format/shard.hpp"

namespace dscheckpoint::format {

std::uint64_t shard_file_bytes(const ShardInfo& shard) {
  return shard.size_bytes - (shard.sealed ? round_up(shard.sealed->size_bytes) : 0);
}

bool is_in_place(const Manifest& manifest) {
  return !manifest.shards.empty() && manifest.shards.front().sealed &&
         manifest.shards.front().sealed->in_place;
}

std::vector<SealedPart> sealed_files(const Manifest& manifest) {
  std::vector<SealedPart> files;
  for (const ShardInfo& shard : manifest.shards) {
    if (shard.sealed && shard.sealed->offset == 0) files.push_back(*shard.sealed);
  }
  return files;
}

bool requires_sealed_files(std::string_view manifest_start) {
  const std::string_view start = manifest_start.substr(0, requires_bytes);
  return start.substr(0, start.find(']')).find(sealed_feature) != std::string_view::npos;
}

void check_sealed_parts(const Manifest& manifest) {
  std::map<std::string_view, std::uint64_t> sizes; // of the files whose parts are still to come
  for (const FileInfo& file : manifest.files) {
    if (file.sealed) sizes.emplace(file.path, file.size_bytes);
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
