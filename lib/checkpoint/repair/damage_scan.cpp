#include "checkpoint/repair/damage_scan.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/read/sealed_shard.hpp"
#include "format/checksum.hpp"
#include "format/names.hpp"
#include "format/shard.hpp"
#include "format/xor_parity.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

using limits::page_bytes;

constexpr std::uint8_t no_holder = 255;

} // namespace

void Patchwork::add_file(const store::Place& path) {
  Copy& copy = copies_.emplace_back();
  copy.reopen = [&context = context_, path] {
    return store::open_object(context, path, {.bulk = true, .from_storage = true});
  };
  copy.file = copy.reopen();
  if (copy.file && copy.file->status().regular) {
    copy.size_bytes = round_down(copy.file->status().size_bytes);
  }
  present_bytes_ += copy.size_bytes;
}

void Patchwork::add_shard(const ShardCopy& copy) {
  if (!copy.shard.sealed) return add_file(copy.directory / copy.shard.name);
  const JoinedShard joined = join_sealed_shard(context_, copy.directory, copy.shard);
  const auto reopen = [&context = context_, copy] {
    return join_sealed_shard(context, copy.directory, copy.shard).object;
  };
  copies_.push_back({joined.object, copy.shard.size_bytes, reopen});
  present_bytes_ += joined.present_bytes;
}

void Patchwork::add_worked_out(const XorSource& others, std::size_t shard) {
  const auto object = std::make_shared<WorkedOutShard>(
      context_, others, format::xor_shard_for(others.stored->manifest, shard).value(), shard);
  worked_out_ = copies_.size();
  copies_.push_back({object, object->status().size_bytes});
  present_bytes_ += object->present_bytes();
}

void Patchwork::close_files() {
  for (Copy& copy : copies_) {
    if (copy.reopen) copy.file.reset();
  }
}

store::Object& Patchwork::object_of(std::size_t copy) {
  std::shared_ptr<store::Object>& file = copies_[copy].file;
  if (!file) file = copies_[copy].reopen();
  if (!file) fail(ErrorKind::incomplete, "a file was removed during the repair");
  return *file;
}

void Patchwork::expect(std::uint64_t size_bytes) {
  holders_.assign(size_bytes / page_bytes, no_holder);
}

void Patchwork::read_copy(std::size_t copy, std::uint64_t offset, std::span<std::byte> out) {
  const std::uint64_t end = std::clamp(copies_[copy].size_bytes, offset, offset + out.size());
  std::ranges::fill(out.subspan(end - offset), std::byte{0});
  out = out.first(end - offset);
  if (out.empty()) return;
  try {
    object_of(copy).read(offset, out);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::io && error.kind() != ErrorKind::damaged) throw;
    if (!read_fault_) {
      read_fault_ = error.fault();
      context_.warn(text("taking what cannot be read for lost: {}", error.what()));
    }
    if (out.size() == page_bytes) return static_cast<void>(std::ranges::fill(out, std::byte{0}));
    // A bad sector fails the whole read, and costs only its own page.
    const std::size_t half = round_up(out.size() / 2);
    read_copy(copy, offset, out.first(half));
    read_copy(copy, offset + half, out.subspan(half));
  }
}

void Patchwork::search(std::uint64_t offset, std::span<std::byte> buffer, std::size_t unit,
                       const Judge& is_sound) {
  for (std::size_t copy = 0; copy < copies_.size() && !has(offset, buffer.size()); ++copy) {
    if (copies_[copy].size_bytes <= offset) continue;
    read_copy(copy, offset, buffer);
    for (std::size_t at = 0; at < buffer.size(); at += unit) {
      if (has(offset + at, unit) || !is_sound(offset + at, buffer.subspan(at, unit))) continue;
      std::ranges::replace(
          std::span(holders_).subspan((offset + at) / page_bytes, unit / page_bytes), no_holder,
          static_cast<std::uint8_t>(copy));
    }
  }
}

bool Patchwork::has(std::uint64_t offset, std::uint64_t size_bytes) const {
  const std::span pages = std::span(holders_).subspan(offset / page_bytes, size_bytes / page_bytes);
  return std::ranges::find(pages, no_holder) == pages.end();
}

std::uint64_t Patchwork::borrowed_bytes() const {
  return page_bytes * std::ranges::count_if(holders_, [&](std::uint8_t holder) {
           return holder != 0 && holder != no_holder && holder != worked_out_;
         });
}

std::uint64_t Patchwork::worked_out_bytes() const {
  return page_bytes * std::ranges::count_if(
                          holders_, [&](std::uint8_t holder) { return holder == worked_out_; });
}

std::uint64_t Patchwork::lost_bytes() const {
  return page_bytes * std::ranges::count(holders_, no_holder);
}

void Patchwork::read(std::uint64_t offset, std::span<std::byte> out) {
  while (!out.empty()) {
    const std::uint8_t holder = holders_[offset / page_bytes];
    std::size_t size = page_bytes;
    while (size < out.size() && holders_[(offset + size) / page_bytes] == holder)
      size += page_bytes;
    if (holder == no_holder) {
      std::ranges::fill(out.first(size), std::byte{0});
    } else {
      const std::uint64_t end = std::clamp(copies_[holder].size_bytes, offset, offset + size);
      std::ranges::fill(out.first(size).subspan(end - offset), std::byte{0});
      object_of(holder).read(offset, out.first(end - offset));
    }
    offset += size;
    out = out.subspan(size);
  }
}

DamageScan::DamageScan(aio::Context& context, const ShardInfo& shard,
                       const std::vector<ShardCopy>& copies, const XorSource* others)
    : content(context), parity(context), context_(context), shard_(shard) {
  for (const ShardCopy& copy : copies) {
    content.add_shard(copy);
    if (shard.parity) parity.add_file(copy.directory / format::parity_name(copy.shard.name));
  }
  if (others != nullptr)
    content.add_worked_out(*others, &shard - others->stored->manifest.shards.data());
  hopeless_ = content.present_bytes() + parity.present_bytes() < shard.size_bytes;
  if (hopeless_) return; // so that no memory is sized by the manifest alone
  content.expect(shard.size_bytes);
  if (shard.parity) search_pages();
  search_blocks();
}

void DamageScan::close_files() {
  content.close_files();
  parity.close_files();
}

// A table that is itself damaged still serves: a wrong entry only costs its page.
void DamageScan::search_pages() {
  const format::ParityShape shape = format::ParityShape::of(shard_);
  parity.expect(shape.parity_bytes());
  const aio::Buffer table(shape.table_bytes());
  const aio::Buffer chunk(
      std::min<std::uint64_t>(scan_chunk_bytes, shape.shard_bytes + shape.parity_bytes()));
  const auto search = [&](Patchwork& file, std::uint64_t size_bytes, std::uint64_t table_offset) {
    for (std::uint64_t offset = 0; offset < size_bytes; offset += chunk.size()) {
      context_.report({"survey", table_offset + offset, shape.shard_bytes + shape.parity_bytes()});
      file.search(offset,
                  chunk.bytes().first(std::min<std::uint64_t>(chunk.size(), size_bytes - offset)),
                  page_bytes, [&](std::uint64_t at, std::span<const std::byte> page) {
                    return format::page_matches(table.bytes(), shard_,
                                                (table_offset + at) / page_bytes, page);
                  });
    }
  };
  for (std::size_t copy = 0; copy < parity.copy_count(); ++copy) {
    parity.read_copy(copy, shape.parity_bytes(), table.bytes());
    search(content, shape.shard_bytes, 0);
    search(parity, shape.parity_bytes(), shape.shard_bytes);
    if (format::checksum(table.bytes()) == shard_.parity.value().table_checksum) return;
  }
}

void DamageScan::search_blocks() {
  if (content.has(0, shard_.size_bytes)) return;
  aio::Buffer buffer;
  const auto search = [&](std::uint64_t offset, std::size_t size_bytes, const Checksum& expected) {
    if (buffer.size() < size_bytes) buffer = aio::Buffer(size_bytes);
    context_.report({"survey", offset, shard_.size_bytes});
    content.search(offset, buffer.bytes().first(size_bytes), size_bytes,
                   [&](std::uint64_t /*offset*/, std::span<const std::byte> bytes) {
                     return format::checksum(bytes) == expected;
                   });
  };
  const std::uint64_t table_bytes = format::table_bytes(shard_.block_count);
  const std::uint64_t table_offset = shard_.size_bytes - table_bytes;
  search(table_offset, table_bytes, shard_.table_checksum);
  if (!content.has(table_offset, table_bytes)) return;
  content.read(table_offset, buffer.bytes());
  const format::BlockTable table = format::decode_table(buffer.bytes(), shard_);
  search(0, format::shard_header_bytes, table.header_checksum);
  for (const format::BlockEntry& block : table.blocks) {
    search(block.file_offset, round_up(block.stored_bytes), block.stored_checksum);
  }
}

std::vector<std::uint64_t> DamageScan::lost_in(std::uint64_t column) const {
  std::vector<std::uint64_t> offsets;
  const std::uint64_t step = shard_.parity.value().row_bytes;
  for (std::uint64_t offset = column * page_bytes; offset < shard_.size_bytes; offset += step) {
    if (!content.has(offset, page_bytes)) offsets.push_back(offset);
  }
  return offsets;
}

std::vector<std::uint64_t> DamageScan::parity_for(std::uint64_t column) const {
  std::vector<std::uint64_t> offsets;
  for (std::uint64_t row = 0; row < shard_.parity.value().rows; ++row) {
    const std::uint64_t offset = row * shard_.parity->row_bytes + column * page_bytes;
    if (parity.has(offset, page_bytes)) offsets.push_back(offset);
  }
  return offsets;
}

bool DamageScan::enough() const {
  if (hopeless_) return false;
  if (!shard_.parity) return content.has(0, shard_.size_bytes);
  for (std::uint64_t column = 0; column < format::ParityShape::of(shard_).columns(); ++column) {
    if (lost_in(column).size() > parity_for(column).size()) return false;
  }
  return true;
}

} // namespace dscheckpoint::checkpoint
