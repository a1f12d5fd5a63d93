#include "interop/cover/covered_file.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/read/extent_index.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "checkpoint/read/small_files.hpp"
#include "format/sealed.hpp"

#include <algorithm>

namespace dscheckpoint::interop {

CoveredFile::CoveredFile(aio::Context& context, Cover cover, aio::Path path,
                         std::uint64_t size_bytes, RawRead read_raw, SlabCache& blocks)
    : context_(context), cover_(std::move(cover)), path_(std::move(path)),
      read_raw_(std::move(read_raw)), blocks_(blocks) {
  if (size_bytes == cover_.file->size_bytes) return;
  cover_.fail(context_, checkpoint::damage_in(
                            path_, text("the sealed file has {} bytes, and was sealed with {}",
                                        size_bytes, cover_.file->size_bytes)));
}

const format::BlockTable& CoveredFile::table_of(std::size_t shard) const {
  const std::lock_guard lock(mutex_);
  if (const auto known = tables_.find(shard); known != tables_.end()) return known->second;
  const auto read_table = [&] { return checkpoint::read_table(context_, *cover_.stored, shard); };
  return tables_[shard] = amending(read_table, [&](Fault& fault) { cover_.advise(fault); });
}

void CoveredFile::read_block(std::size_t shard, const format::BlockEntry& block,
                             std::byte* padded) const {
  const Manifest& manifest = cover_.stored->manifest;
  const std::uint64_t offset = manifest.shards[shard].sealed.value().offset + block.stream_offset;
  read_raw_(offset, {padded, block.decoded_bytes});
  const Checksum found =
      format::pad_and_checksum({padded, round_up(block.decoded_bytes)}, block.decoded_bytes);
  if (found == block.decoded_checksum) return;
  Fault fault = checkpoint::damage_in(path_, "checksum mismatch in a block of the sealed file");
  fault.offset = offset;
  fault.bytes_expected = block.decoded_bytes;
  checkpoint::ExtentIndex(manifest).name_affected({shard, block.stream_offset, block.decoded_bytes},
                                                  fault);
  cover_.fail(context_, std::move(fault));
}

void CoveredFile::read(std::uint64_t offset, std::span<std::byte> out) const {
  if (format::is_small(*cover_.file)) {
    const auto fill = [&](std::byte* whole) {
      const std::string content =
          checkpoint::read_small_file(context_, *cover_.stored, *cover_.file);
      std::ranges::copy(bytes_of(content), whole);
    };
    if (out.empty()) return;
    return amending(
        [&] {
          blocks_.read({cache_key_, 0, cover_.file->size_bytes}, offset, out, fill);
        },
        [&](Fault& fault) { cover_.advise(fault); });
  }
  for (const Extent& extent : cover_.extents(offset, out.size())) {
    const format::BlockTable& table = table_of(extent.shard);
    const std::uint64_t end = extent.offset + extent.size_bytes;
    for (std::uint64_t at = extent.offset; at < end;) {
      const format::BlockEntry& block = *std::prev(
          std::ranges::upper_bound(table.blocks, at, {}, &format::BlockEntry::stream_offset));
      const std::uint64_t skipped = at - block.stream_offset;
      const std::span part = out.first(std::min(block.decoded_bytes - skipped, end - at));
      const auto fill = [&](std::byte* padded) { read_block(extent.shard, block, padded); };
      const std::uint64_t padded_bytes = round_up(block.decoded_bytes);
      if (part.size() == padded_bytes) {
        fill(part.data());
      } else {
        blocks_.read({cache_key_, offset - skipped, padded_bytes}, skipped, part, fill);
      }
      at += part.size();
      offset += part.size();
      out = out.subspan(part.size());
    }
  }
}

} // namespace dscheckpoint::interop
