#include "checkpoint/copy/checked_object.hpp"

#include "aio/worker_group.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "format/checksum.hpp"
#include "format/names.hpp"
#include "format/parity.hpp"
#include "format/sealed.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

CheckedObject::Stretch stretch_with(std::uint64_t end, Checksum sum) {
  return {end, [sum](std::span<const std::byte> bytes) { return format::checksum(bytes) == sum; }};
}

[[noreturn]] void fail_mismatch(const aio::Path& path, std::uint64_t offset, std::uint64_t size) {
  Fault fault = damage_in(path, "checksum mismatch");
  fault.offset = offset;
  fault.bytes_expected = size;
  fault.advice = "`dscheckpoint verify` names what is affected, and `repair` may mend it";
  throw Error(std::move(fault));
}

CheckedObject checked_shard(const ShardInfo& shard, format::BlockTable table) {
  CheckedObject object{shard.name, format::shard_file_bytes(shard)};
  object.stretches.push_back(stretch_with(format::shard_header_bytes, table.header_checksum));
  if (shard.sealed) table.blocks.clear();
  std::ranges::sort(table.blocks, {}, &format::BlockEntry::file_offset);
  for (const format::BlockEntry& block : table.blocks) {
    object.stretches.push_back(
        stretch_with(block.file_offset + round_up(block.stored_bytes), block.stored_checksum));
  }
  object.stretches.push_back(stretch_with(object.size_bytes, shard.table_checksum));
  return object;
}

CheckedObject checked_parity(aio::Context& context, const store::Stored& stored,
                             const ShardInfo& shard) {
  const format::ParityShape shape = format::ParityShape::of(shard);
  const Checksum table_checksum = shard.parity.value().table_checksum;
  CheckedObject object{format::parity_name(shard.name), shape.file_bytes()};
  const auto file = open_recorded(context, stored, object.name, object.size_bytes, {});
  const auto table = std::make_shared<std::vector<std::byte>>(shape.table_bytes());
  file->read(shape.parity_bytes(), *table);
  if (format::checksum(*table) != table_checksum) {
    fail_mismatch(file->path(), shape.parity_bytes(), table->size());
  }
  for (std::uint64_t at = 0; at < shape.parity_bytes(); at += limits::page_bytes) {
    const std::uint64_t page = (shard.size_bytes + at) / limits::page_bytes;
    object.stretches.push_back({at + limits::page_bytes, [table, &shard, page](auto bytes) {
                                  return format::page_matches(*table, shard, page, bytes);
                                }});
  }
  object.stretches.push_back(stretch_with(object.size_bytes, table_checksum));
  return object;
}

CheckedObject checked_sealed_file(aio::Context& context, const store::Stored& stored,
                                  std::size_t index, const SealedPart& first) {
  CheckedObject object{first.name, first.file_bytes, &first};
  for (std::uint64_t end = 0; end < first.file_bytes; ++index) {
    for (const format::BlockEntry& block : read_table(context, stored, index).blocks) {
      object.stretches.push_back(stretch_with(end += block.stored_bytes, block.stored_checksum));
    }
  }
  return object;
}

// Consecutive stretches that one request reads together.
struct Haul {
  std::uint64_t offset;
  std::span<const CheckedObject::Stretch> stretches;
};

std::vector<Haul> plan_hauls(const CheckedObject& object) {
  constexpr std::uint64_t usual_bytes = 4 << 20;
  std::vector<Haul> hauls;
  std::uint64_t offset = 0;
  for (std::span rest(object.stretches); !rest.empty();) {
    std::size_t count = 1;
    while (count < rest.size() && rest[count].end - offset <= usual_bytes) ++count;
    hauls.push_back({std::exchange(offset, rest[count - 1].end), rest.first(count)});
    rest = rest.subspan(count);
  }
  return hauls;
}

} // namespace

std::vector<CheckedObject> objects_of_shard(aio::Context& context, const store::Stored& stored,
                                            std::size_t index) {
  const ShardInfo& shard = stored.manifest.shards[index];
  std::vector<CheckedObject> objects{checked_shard(shard, read_table(context, stored, index))};
  if (shard.parity) objects.push_back(checked_parity(context, stored, shard));
  if (shard.sealed && shard.sealed->offset == 0) {
    objects.push_back(checked_sealed_file(context, stored, index, *shard.sealed));
  }
  return objects;
}

void read_checked(aio::Context& context, const CheckedObject& object, store::Object& from,
                  Progress progress, const TakeRange& take) {
  constexpr std::uint64_t most_buffered_bytes = 96 << 20;
  constexpr std::uint64_t usual_workers = 16; // they mostly wait, each for one read
  const std::vector<Haul> hauls = plan_hauls(object);
  std::uint64_t buffer_bytes = limits::page_bytes;
  for (const Haul& haul : hauls) {
    buffer_bytes = std::max(buffer_bytes, round_up(haul.stretches.back().end - haul.offset));
  }
  const std::uint64_t wanted =
      context.options().threads != 0 ? context.options().threads : usual_workers;
  const std::uint64_t workers = std::min<std::uint64_t>(
      hauls.size(), std::clamp<std::uint64_t>(most_buffered_bytes / buffer_bytes, 1, wanted));
  aio::WorkerGroup group(context, progress.phase, progress.bytes_total);
  group.advance(progress.bytes_done);
  aio::WorkerGroup::Tickets tickets(group, hauls.size());
  group.run(static_cast<unsigned>(workers), [&](unsigned /*worker*/) {
    const aio::Buffer buffer(buffer_bytes);
    while (const std::optional<std::uint64_t> index = tickets.take()) {
      const Haul& haul = hauls[*index];
      const std::span bytes = buffer.bytes().first(haul.stretches.back().end - haul.offset);
      std::ranges::fill(buffer.bytes().first(round_up(bytes.size())).subspan(bytes.size()),
                        std::byte{0});
      from.read(haul.offset, bytes);
      std::uint64_t at = haul.offset;
      for (const CheckedObject::Stretch& stretch : haul.stretches) {
        const std::uint64_t size = stretch.end - at;
        if (!stretch.is_sound(buffer.bytes().subspan(at - haul.offset, round_up(size)))) {
          fail_mismatch(from.path(), at, size);
        }
        at = stretch.end;
      }
      take(haul.offset, bytes);
      group.advance(bytes.size());
    }
  });
}

} // namespace dscheckpoint::checkpoint
