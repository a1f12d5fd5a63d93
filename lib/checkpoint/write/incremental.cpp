#include "checkpoint/write/incremental.hpp"

#include "aio/worker_group.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "checkpoint/read/verify.hpp"
#include "format/names.hpp"
#include "store/manifest.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

using BlockKey = std::tuple<std::uint64_t, std::uint64_t, std::uint32_t>; // checksum, then size

BlockKey key_of(const Checksum& decoded, std::uint32_t size_bytes) {
  return {decoded.high, decoded.low, size_bytes};
}

// Runs `work`, which reads the base. Turns any Error but a cancellation into a warning and `false`.
bool using_base(aio::Context& context, const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupted) throw;
    context.warn(text("writing afresh what the base cannot give: {}", error.what()));
    return false;
  }
}

// Hashes `blocks`, and indexes them by checksum and size.
std::multimap<BlockKey, PlannedBlock*> hash_blocks(aio::Context& context,
                                                   const BlockPlan& block_plan,
                                                   const std::vector<PlannedBlock*>& blocks) {
  std::uint64_t total_bytes = 0;
  std::size_t buffer_bytes = 0;
  for (const PlannedBlock* block : blocks) {
    total_bytes += block->size_bytes;
    buffer_bytes = std::max<std::uint64_t>(buffer_bytes, round_up(block->size_bytes));
  }
  std::vector<Checksum> checksums(blocks.size());
  aio::WorkerGroup group(context, "compare", total_bytes);
  group.for_each(blocks.size(), buffer_bytes, [&](std::size_t i, std::span<std::byte> buffer) {
    block_plan.gather(*blocks[i], buffer);
    checksums[i] = format::pad_and_checksum(buffer, blocks[i]->size_bytes);
    group.advance(blocks[i]->size_bytes);
  });
  std::multimap<BlockKey, PlannedBlock*> by_content;
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    by_content.emplace(key_of(checksums[i], blocks[i]->size_bytes), blocks[i]);
  }
  return by_content;
}

// A shard is worth cloning if at least half of its bytes are still wanted.
bool is_mostly_live(const format::BlockTable& table,
                    const std::multimap<BlockKey, PlannedBlock*>& wanted) {
  std::uint64_t live_bytes = 0;
  // One wanted block of zeros must not make all of the shard's blocks of zeros count as live.
  std::map<BlockKey, std::size_t> unmatched;
  for (const format::BlockEntry& entry : table.blocks) {
    const BlockKey key = key_of(entry.decoded_checksum, entry.decoded_bytes);
    const auto [left, is_new] = unmatched.try_emplace(key);
    if (is_new) left->second = wanted.count(key);
    if (left->second == 0) continue;
    --left->second;
    live_bytes += entry.decoded_bytes;
  }
  return live_bytes > 0 && 2 * live_bytes >= table.stream_bytes();
}

void check_shard(aio::Context& context, const store::Stored& base, std::size_t index) {
  const ShardInfo& shard = base.manifest.shards[index];
  const std::unique_ptr<store::Commits> commits = store::commits(context, base.directory);
  commits->check_clonable(shard.name);
  if (shard.parity) commits->check_clonable(format::parity_name(shard.name));
  VerifyReport report = verify_shards(context, base, {index}).report;
  if (!report.ok()) throw Error(std::move(report.faults));
}

// Clones a shard and its parity file, if any. On failure, returns false and keeps neither.
bool clone_shard(store::Transaction& transaction, const store::Place& base, const ShardInfo& shard,
                 const std::string& name) {
  if (!transaction.clone(base / shard.name, name)) return false;
  if (!shard.parity ||
      transaction.clone(base / format::parity_name(shard.name), format::parity_name(name))) {
    return true;
  }
  transaction.discard(name);
  return false;
}

} // namespace

std::vector<ShardInfo> reuse_shards(aio::Context& context, const Destination& destination,
                                    const BlockPlan& block_plan, const aio::Path& base,
                                    std::vector<PlannedBlock*>& blocks, bool with_parity) {
  store::Stored stored;
  if (!using_base(context, [&] { stored = store::open_stored(context, store::Place(base)); }))
    return {};
  std::multimap<BlockKey, PlannedBlock*> wanted = hash_blocks(context, block_plan, blocks);
  std::vector<ShardInfo> cloned;
  for (std::size_t index = 0; index < stored.manifest.shards.size(); ++index) {
    if (stored.manifest.shards[index].sealed) continue; // users may edit a sealed file in place
    if (stored.manifest.shards[index].xor_parity) continue;
    if (!destination.is_own_number(stored.manifest.shards[index].name)) continue;
    if (!with_parity) stored.manifest.shards[index].parity.reset();
    if (with_parity && !stored.manifest.shards[index].parity) {
      context.note_fallback("the base has no parity; writing the blocks afresh");
      continue;
    }
    format::BlockTable table;
    if (!using_base(context, [&] { table = read_table(context, stored, index); })) continue;
    if (!is_mostly_live(table, wanted)) continue;
    if (!using_base(context, [&] { check_shard(context, stored, index); })) continue;
    ShardInfo shard = stored.manifest.shards[index];
    const std::string name = destination.shard_name(cloned.size());
    if (!clone_shard(destination.transaction, stored.directory, shard, name)) break;
    for (const format::BlockEntry& entry : table.blocks) {
      const auto [first, last] =
          wanted.equal_range(key_of(entry.decoded_checksum, entry.decoded_bytes));
      for (auto match = first; match != last; ++match) {
        match->second->shard = cloned.size();
        match->second->stream_offset = entry.stream_offset;
      }
      wanted.erase(first, last);
    }
    shard.name = name;
    cloned.push_back(std::move(shard));
  }
  blocks.clear();
  for (const auto& [key, block] : wanted) blocks.push_back(block);
  std::ranges::sort(blocks); // pointers into one array, so this restores the plan's order
  return cloned;
}

} // namespace dscheckpoint::checkpoint
