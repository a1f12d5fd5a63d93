#include "checkpoint/audit.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/shard_reader.hpp"

#include <algorithm>
#include <deque>
#include <numeric>

namespace dscheckpoint {
namespace checkpoint {
namespace {

struct AuditJob final : ShardJob {
  std::vector<std::size_t> choose(const format::BlockTable& table) override {
    if (table.stream_bytes() < used_bytes) {
      malformed("the manifest names bytes past the end of this shard's blocks");
    }
    bytes_checked += format::shard_header_bytes + format::table_bytes(table.blocks.size());
    std::vector<std::size_t> all(table.blocks.size());
    std::iota(all.begin(), all.end(), 0);
    return all;
  }

  std::uint64_t take(std::size_t /*position*/, const format::BlockEntry& block,
                     std::span<const std::byte> content) override {
    if (*watch) (*watch)(shard, block.stream_offset, content);
    ++blocks_checked;
    bytes_checked += round_up(block.stored_bytes);
    return round_up(block.stored_bytes);
  }

  std::size_t shard = 0;
  const BlockWatch* watch = nullptr;
  std::uint64_t used_bytes = 0; // how far into the stream the manifest's extents reach
  std::atomic<std::uint64_t> blocks_checked{0};
  std::atomic<std::uint64_t> bytes_checked{0};
};

} // namespace

VerifyReport audit_shards(aio::Context& context, const Stored& stored,
                          const std::vector<std::size_t>& shards, const BlockWatch& watch) {
  const Manifest& manifest = stored.manifest;
  std::deque<AuditJob> jobs(manifest.shards.size());
  const auto note_use = [&](const std::vector<Extent>& extents) {
    for (const Extent& extent : extents) {
      std::uint64_t& used = jobs[extent.shard].used_bytes;
      used = std::max(used, extent.offset + extent.size_bytes);
    }
  };
  for (const TensorInfo& tensor : manifest.tensors) {
    for (const Piece& piece : tensor.pieces) note_use(piece.data);
  }
  for (const FileInfo& file : manifest.files) note_use(file.data);

  ReadPlan plan{.phase = "verify", .audit = true};
  for (const std::size_t index : shards) {
    const ShardInfo& shard = manifest.shards[index];
    jobs[index].shard = index;
    jobs[index].watch = &watch;
    plan.jobs.emplace_back(index, &jobs[index]);
    plan.total_bytes +=
        shard.size_bytes - format::shard_header_bytes - format::table_bytes(shard.block_count);
  }
  VerifyReport report{.faults = read_shards(context, stored, plan),
                      .tensor_count = manifest.tensors.size(),
                      .shard_count = shards.size(),
                      .bytes_checked = stored.manifest_bytes};
  for (const AuditJob& job : jobs) {
    report.blocks_checked += job.blocks_checked;
    report.bytes_checked += job.bytes_checked;
  }
  return report;
}

VerifyReport audit(aio::Context& context, const Stored& stored, const BlockWatch& watch) {
  std::vector<std::size_t> all(stored.manifest.shards.size());
  std::iota(all.begin(), all.end(), 0);
  return audit_shards(context, stored, all, watch);
}

} // namespace checkpoint

VerifyReport verify(const std::filesystem::path& path, const IoOptions& options) {
  aio::Context context(options);
  VerifyReport report;
  try {
    report =
        checkpoint::audit(context, checkpoint::open_stored(context, aio::tidy_path(path), true));
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupted) throw;
    report.faults = error.faults();
  }
  report.statistics = context.statistics();
  return report;
}

ErrorKind gravest_kind(std::span<const Fault> faults) {
  if (faults.empty()) refuse("there are no faults to choose from");
  for (const ErrorKind kind :
       {ErrorKind::damaged, ErrorKind::io, ErrorKind::incomplete, ErrorKind::usage}) {
    if (std::ranges::find(faults, kind, &Fault::kind) != faults.end()) return kind;
  }
  return faults.front().kind;
}

} // namespace dscheckpoint
