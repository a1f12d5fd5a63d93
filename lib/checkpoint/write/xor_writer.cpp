#include "checkpoint/write/xor_writer.hpp"

#include "base/numbers.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "checkpoint/read/xor_row.hpp"
#include "format/checksum.hpp"

namespace dscheckpoint::checkpoint {

format::ParityPlan plan_parity(std::vector<ShardInfo> reused,
                               const std::vector<PlannedShard>& planned, double share) {
  if (share == 0) return {};
  for (const PlannedShard& shard : planned) {
    reused.push_back({.size_bytes = shard.raw_bytes(), .sealed = shard.sealed});
  }
  return format::plan_parity(reused, share);
}

void add_xor_shard(aio::Context& context, const Destination& destination,
                   const format::ParityPlan& plan, store::Stored& stored, std::size_t first_shard) {
  if (plan.xor_bytes == 0) return;
  std::vector<ShardInfo>& shards = stored.manifest.shards;
  const std::size_t index = shards.size();
  XorParity parity{destination.transaction.id()};
  std::uint64_t row_bytes = 0;
  for (const format::Unit& unit : format::units_of(shards)) {
    if (unit.first_shard < first_shard || unit.size_bytes > plan.xor_bytes) continue;
    row_bytes = std::max(row_bytes, unit.size_bytes);
    for (std::size_t i = 0; i < unit.shard_count; ++i)
      parity.covers.push_back(index - unit.first_shard - i);
  }
  if (parity.covers.empty()) return;
  const std::uint64_t block_count = divide_up(row_bytes, format::xor_block_bytes);
  const std::uint64_t table_bytes = format::table_bytes(block_count);
  ShardInfo& shard = shards.emplace_back(
      ShardInfo{.name = destination.shard_name(index),
                .size_bytes = format::shard_header_bytes + row_bytes + table_bytes,
                .block_count = block_count,
                .xor_parity = std::move(parity)});
  WorkedOutShard source(context, {&stored, nullptr}, index, index);
  const auto out = destination.transaction.create(
      shard.name, {.bulk = true, .most_bytes = shard.size_bytes, .exact = true, .depth = 8});
  const std::uint64_t step = std::min(row_bytes, 16 * format::xor_block_bytes);
  const aio::Buffer buffer(std::max(step, table_bytes));
  std::uint64_t offset = 0;
  const auto pass_on = [&](std::uint64_t size_bytes) {
    context.report({"parity", offset, shard.size_bytes});
    const std::span bytes = buffer.bytes().first(size_bytes);
    source.read(std::exchange(offset, offset + size_bytes), bytes);
    out->append(bytes);
    return bytes;
  };
  pass_on(format::shard_header_bytes);
  for (std::uint64_t done = 0; done < row_bytes; done += step)
    pass_on(std::min(step, row_bytes - done));
  shard.table_checksum = format::checksum(pass_on(table_bytes));
  if (source.has_met_a_gap()) {
    throw Error(
        damage_in(stored.directory, "a file was removed or cut while its parity was computed"));
  }
  out->finish();
}

} // namespace dscheckpoint::checkpoint
