#include "checkpoint/read/xor_row.hpp"

#include "base/numbers.hpp"
#include "checkpoint/read/sealed_shard.hpp"
#include "format/checksum.hpp"
#include "format/endian.hpp"
#include "format/xor_parity.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

using format::xor_block_bytes;

JoinedShard open_whole_shard(aio::Context& context, const store::Stored& stored,
                             std::size_t index) {
  const ShardInfo& shard = stored.manifest.shards[index];
  if (shard.sealed) return join_sealed_shard(context, stored.directory, shard);
  auto object = store::open_object(context, stored.directory / shard.name,
                                   {.bulk = true, .from_storage = true});
  if (!object || !object->status().regular) return {};
  return {object, round_down(object->status().size_bytes)};
}

} // namespace

WorkedOutShard::WorkedOutShard(aio::Context& context, const XorSource& others,
                               std::size_t xor_shard, std::size_t wanted)
    : context_(context), stored_(*others.stored), substitute_(others.substitute),
      xor_shard_(xor_shard), wanted_(wanted),
      path_(stored_.directory / stored_.manifest.shards[wanted].name),
      status_{.size_bytes = stored_.manifest.shards[wanted].size_bytes},
      row_bytes_(format::xor_row_bytes(stored_.manifest.shards[xor_shard])),
      header_(format::shard_header_bytes) {
  const XorParity& parity = stored_.manifest.shards[xor_shard].xor_parity.value();
  for (const std::uint64_t distance : parity.covers) {
    members_.push_back({xor_shard - distance, total_bytes_});
    if (members_.back().shard == wanted) own_start_ = total_bytes_;
    total_bytes_ += stored_.manifest.shards[members_.back().shard].size_bytes;
  }
  format::encode_shard_header(parity.id, header_);
  table_.header_checksum = format::checksum(header_);
}

JoinedShard WorkedOutShard::open_shard(std::size_t shard) const {
  const std::shared_ptr<store::Object> mended = substitute_ ? substitute_(shard) : nullptr;
  if (mended) return {mended, mended->status().size_bytes};
  return open_whole_shard(context_, stored_, shard);
}

std::uint64_t WorkedOutShard::present_bytes() const {
  if (wanted_ != xor_shard_) return open_shard(xor_shard_).present_bytes;
  std::uint64_t total = status_.size_bytes - row_bytes_;
  for (auto member = members_.begin(); member != members_.end() && total < status_.size_bytes;
       ++member) {
    total += open_shard(member->shard).present_bytes;
  }
  return total;
}

void WorkedOutShard::add_shard(std::size_t shard, std::uint64_t offset, std::span<std::byte> sum) {
  context_.poll();
  const JoinedShard other = open_shard(shard);
  has_met_a_gap_ =
      has_met_a_gap_ || other.present_bytes < stored_.manifest.shards[shard].size_bytes;
  const std::uint64_t end = other.object ? round_down(other.object->status().size_bytes) : 0;
  if (offset >= end) return;
  if (scratch_.size() < sum.size()) scratch_ = aio::Buffer(sum.size());
  const std::span bytes = scratch_.bytes().first(std::min<std::uint64_t>(sum.size(), end - offset));
  other.object->read(offset, bytes);
  for (std::size_t at = 0; at < bytes.size(); at += sizeof(std::uint64_t)) {
    format::store(&sum[at],
                  format::load<std::uint64_t>(&sum[at]) ^ format::load<std::uint64_t>(&bytes[at]));
  }
}

// XORs into `sum` the bytes from `column` on of every row, skipping the wanted shard. The rows are
// the covered shards laid end to end and cut every `row_bytes_`.
void WorkedOutShard::add_columns(std::uint64_t column, std::span<std::byte> sum) {
  for (std::uint64_t start = column; start < total_bytes_; start += row_bytes_) {
    const std::uint64_t end = start + sum.size();
    for (auto member = std::ranges::upper_bound(members_, start, {}, &Member::start) - 1;
         member != members_.end() && member->start < end; ++member) {
      if (member->shard == wanted_) continue;
      const std::uint64_t from = std::max(start, member->start);
      const std::uint64_t to =
          std::min(end, member->start + stored_.manifest.shards[member->shard].size_bytes);
      add_shard(member->shard, from - member->start, sum.subspan(from - start, to - from));
    }
  }
}

void WorkedOutShard::read_row(std::uint64_t column, std::span<std::byte> out) {
  std::ranges::fill(out, std::byte{0});
  add_columns(column, out);
  table_.blocks.resize(divide_up(row_bytes_, xor_block_bytes));
  for (std::uint64_t at = round_up(column, xor_block_bytes); at < row_bytes_;
       at += xor_block_bytes) {
    const auto size = static_cast<std::uint32_t>(std::min(xor_block_bytes, row_bytes_ - at));
    if (!fits(at - column, size, out.size())) return;
    const Checksum sum = format::checksum(out.subspan(at - column, size));
    table_.blocks[at / xor_block_bytes] = {header_.size() + at, at,  size, size,
                                           format::Codec::raw,  sum, sum};
  }
}

void WorkedOutShard::read_table(std::uint64_t offset, std::span<std::byte> out) {
  const aio::Buffer buffer(std::max(xor_block_bytes, status_.size_bytes - row_bytes_));
  for (std::uint64_t at = 0; at < row_bytes_; at += xor_block_bytes) {
    if (!table_.blocks.empty() && table_.blocks[at / xor_block_bytes].stored_bytes > 0) continue;
    read_row(at, buffer.bytes().first(std::min(xor_block_bytes, row_bytes_ - at)));
  }
  format::encode_table(table_, buffer.bytes().first(format::table_bytes(table_.blocks.size())));
  std::copy_n(buffer.data() + offset, out.size(), out.data());
}

void WorkedOutShard::read(std::uint64_t offset, std::span<std::byte> out) {
  while (!out.empty()) {
    std::span part = out;
    if (wanted_ != xor_shard_) {
      const std::uint64_t column = (own_start_ + offset) % row_bytes_;
      part = out.first(std::min<std::uint64_t>(out.size(), row_bytes_ - column));
      std::ranges::fill(part, std::byte{0});
      add_shard(xor_shard_, header_.size() + column, part);
      add_columns(column, part);
    } else if (offset == 0) {
      part = out.first(header_.size());
      std::ranges::copy(header_, part.begin());
    } else if (const std::uint64_t column = offset - header_.size(); column < row_bytes_) {
      part = out.first(std::min<std::uint64_t>(out.size(), row_bytes_ - column));
      read_row(column, part);
    } else {
      read_table(column - row_bytes_, part);
    }
    offset += part.size();
    out = out.subspan(part.size());
  }
}

} // namespace dscheckpoint::checkpoint
