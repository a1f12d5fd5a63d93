#include "checkpoint/write/incremental.hpp"

#include "aio/paths.hpp"
#include "aio/worker_group.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "checkpoint/read/verify.hpp"
#include "format/names.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {
namespace {

using BlockKey = std::tuple<std::uint64_t, std::uint64_t, std::uint32_t>; // checksum, then size

BlockKey key_of(const Checksum& decoded, std::uint32_t size_bytes) {
  return {decoded.high, decoded.low, size_bytes};
}

// Runs `work` on the base. Returns false, with a warning, if the base is at fault.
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

// Maps the content of each block to the blocks that have it.
std::multimap<BlockKey, PlannedBlock*> hash_blocks(aio::Context& context,
                                                   const BlockPlan& block_plan,
                                                   const std::vector<PlannedBlock*>& blocks) {
  std::uint64_t total_bytes = 0;
  std::size_t buffer_bytes = 0;
  for (const PlannedBlock* block : blocks) {
    total_bytes += block->size_bytes;
    buffer_bytes = std::max(buffer_bytes, round_up(block->size_bytes));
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

// A shard is worth linking if at least half of its bytes are still wanted.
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

// A hard link to a symbolic link would leave the new checkpoint depending on whatever that names.
void refuse_link(aio::Context& context, const aio::Path& path) {
  const auto status = aio::status_if_present(context, path, aio::Links::keep);
  if (status && status->type == aio::FileType::link) refuse("{} is a symbolic link", to_utf8(path));
}

void check_shard(aio::Context& context, const Stored& base, std::size_t index) {
  const ShardInfo& shard = base.manifest.shards[index];
  refuse_link(context, base.directory / shard.name);
  if (shard.parity) refuse_link(context, base.directory / format::parity_name(shard.name));
  VerifyReport report = verify_shards(context, base, {index});
  if (!report.ok()) throw Error(std::move(report.faults));
}

bool link_shard(aio::Context& context, const aio::Path& from, const aio::Path& to) {
  const aio::Status linked = context.retrying([&] { return context.os().link(from, to); });
  // NFS can report a failure for a link that it made. Nobody else uses this name.
  if (!linked.ok() && !aio::status_if_present(context, to)) {
    context.note_fallback(
        text("hard links are unavailable ({}); writing the blocks afresh", aio::reason(linked)));
    return false;
  }
  // The base may be a fresh copy that nobody has synced, and its count of links has just changed.
  aio::File file(context, to, aio::Access::read);
  file.sync();
  file.close();
  return true;
}

} // namespace

std::vector<ShardInfo> reuse_shards(aio::Context& context, Transaction& transaction,
                                    const BlockPlan& block_plan, const aio::Path& base,
                                    std::vector<PlannedBlock*>& blocks, bool with_parity) {
  Stored stored;
  if (!using_base(context, [&] { stored = open_stored(context, base); })) return {};
  std::multimap<BlockKey, PlannedBlock*> wanted = hash_blocks(context, block_plan, blocks);
  std::vector<ShardInfo> linked;
  for (std::size_t index = 0; index < stored.manifest.shards.size(); ++index) {
    if (!transaction.is_in_lane(stored.manifest.shards[index].name)) continue;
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
    const aio::Path path = transaction.claim_shard(linked.size());
    if (!link_shard(context, stored.directory / shard.name, path)) break;
    const std::string name = to_utf8(path.filename());
    if (shard.parity && !link_shard(context, stored.directory / format::parity_name(shard.name),
                                    transaction.claim(format::parity_name(name)))) {
      aio::check(context.retrying([&] { return context.os().remove(path); }), path);
      break;
    }
    for (const format::BlockEntry& entry : table.blocks) {
      const auto [first, last] =
          wanted.equal_range(key_of(entry.decoded_checksum, entry.decoded_bytes));
      for (auto match = first; match != last; ++match) {
        match->second->shard = linked.size();
        match->second->stream_offset = entry.stream_offset;
      }
      wanted.erase(first, last);
    }
    shard.name = name;
    linked.push_back(std::move(shard));
  }
  blocks.clear();
  for (const auto& [key, block] : wanted) blocks.push_back(block);
  std::ranges::sort(blocks); // they lie in one array, so this is the plan's order
  return linked;
}

} // namespace dscheckpoint::checkpoint
