#include "checkpoint/write/writer.hpp"

#include "aio/location.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/distributed/group_save.hpp"
#include "checkpoint/read/verify.hpp"
#include "checkpoint/repair/manifest_backup.hpp"
#include "checkpoint/write/incremental.hpp"
#include "checkpoint/write/parity_writer.hpp"
#include "checkpoint/write/shard_writer.hpp"
#include "checkpoint/write/sources.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"

#include <chrono>

namespace dscheckpoint {
namespace checkpoint {
namespace {

std::string time_now() {
  namespace chrono = std::chrono;
  const auto now = chrono::floor<chrono::seconds>(chrono::system_clock::now());
  const auto midnight = chrono::floor<chrono::days>(now);
  const chrono::year_month_day date(midnight);
  const chrono::hh_mm_ss time(now - midnight);
  return text("{:04}-{:02}-{:02}T{:02}:{:02}:{:02}Z", static_cast<int>(date.year()),
              static_cast<unsigned>(date.month()), static_cast<unsigned>(date.day()),
              time.hours().count(), time.minutes().count(), time.seconds().count());
}

// Where a file takes one write at a time, each worker gets a shard of its own.
std::uint64_t shard_bytes_for(const aio::Context& context, const aio::VolumeStatus& volume,
                              const std::vector<PlannedBlock*>& blocks,
                              const SaveOptions& options) {
  constexpr std::uint64_t smallest_share = std::uint64_t{32} << 20;
  const std::size_t block_bytes = context.options().block_size_bytes;
  std::uint64_t total = 0;
  for (const PlannedBlock* block : blocks) total += block->size_bytes;
  const std::uint64_t limit = options.shard_size_bytes;
  if (options.parity > 0) return shard_bytes_with_parity(total, limit, block_bytes, options.parity);
  if (!volume.serial_writes) return limit;
  const std::uint64_t share = total / context.staffing(blocks.size(), block_bytes).workers;
  return std::min(limit, std::max(smallest_share, share + block_bytes));
}

void read_back(aio::Context& context, const Stored& stored) {
  VerifyReport report = verify_stored(context, stored);
  if (report.ok()) return;
  for (Fault& fault : report.faults) {
    fault.advice = "Nothing was committed. Check the storage and the memory, then save again";
  }
  throw Error(std::move(report.faults));
}

} // namespace

void check_options(const SaveOptions& options) {
  if (options.shard_size_bytes < limits::page_bytes) {
    refuse("the shard size must be at least 4096, not {}", options.shard_size_bytes);
  }
  check_parity_share(options.parity);
}

Written write_data(aio::Context& context, Transaction& transaction, const Contents& contents,
                   ManifestBuilder& builder, const SaveOptions& options) {
  BlockPlan block_plan(builder.items,
                       std::min<std::uint64_t>(context.options().block_size_bytes,
                                               round_down(options.shard_size_bytes)));
  std::vector<PlannedBlock*> blocks;
  for (PlannedBlock& block : block_plan.blocks()) blocks.push_back(&block);
  std::vector<ShardInfo> reused;
  if (!options.base.empty()) {
    reused =
        reuse_shards(context, transaction, block_plan, options.base, blocks, options.parity > 0);
  }
  WritePlan plan{.compression = options.compression,
                 .volume = aio::volume_status(context, transaction.directory()),
                 .parity = options.parity};
  plan.shards = place_in_shards(blocks, shard_bytes_for(context, plan.volume, blocks, options),
                                reused.size());
  block_plan.record_extents();

  Stored stored{transaction.directory(), std::move(builder.manifest)};
  Manifest& manifest = stored.manifest;
  manifest.id = transaction.id();
  manifest.created = time_now();
  manifest.writer = text("dscheckpoint {}", version());
  manifest.shards = reused;
  for (ShardInfo& shard : write_shards(context, transaction, block_plan, plan)) {
    manifest.shards.push_back(std::move(shard));
  }
  check_sources_unchanged(contents);
  format::check_extents(manifest);
  if (options.verify) read_back(context, stored);
  Written written{std::move(manifest)};
  for (const ShardInfo& shard : reused) written.reused_bytes += format::stored_bytes(shard);
  return written;
}

SaveResult stage(aio::Context& context, Transaction& transaction, Written& written,
                 const SaveOptions& options) {
  Manifest& manifest = written.manifest;
  manifest.has_spare = options.parity > 0;
  const std::string encoded = format::encode_manifest(manifest);
  SaveResult result{.id = manifest.id,
                    .tensor_count = manifest.tensors.size(),
                    .file_count = manifest.files.size(),
                    .shard_count = manifest.shards.size(),
                    .content_bytes = content_bytes(manifest),
                    .stored_bytes = encoded.size(),
                    .reused_bytes = written.reused_bytes};
  for (const ShardInfo& shard : manifest.shards) result.stored_bytes += format::stored_bytes(shard);
  if (manifest.has_spare) {
    result.stored_bytes += encoded.size();
    write_manifest_copy(context, transaction.claim(format::backup_name(manifest.id)), encoded,
                        options.verify);
  }
  transaction.stage(encoded, options.verify);
  context.report({"save", result.content_bytes, result.content_bytes});
  return result;
}

void Duties::commit(aio::Context& context, Transaction& transaction) const {
  if (may_replace && may_replace()) transaction.allow_overwrite();
  transaction.commit();
  if (after) after(context);
}

SaveResult write(aio::Context& context, const Contents& contents, const aio::Path& path,
                 SaveOptions options, const Duties& duties) {
  check_options(options);
  if (!options.base.empty()) options.base = aio::locate(context, options.base);
  ManifestBuilder builder(contents);
  std::optional<RunRecord> run;
  if (duties.before) run = duties.before(context, options, {});
  Transaction transaction(context, path, options.overwrite);
  Written written = write_data(context, transaction, contents, builder, options);
  written.manifest.run = run;
  SaveResult result = stage(context, transaction, written, options);
  duties.commit(context, transaction);
  return result;
}

} // namespace checkpoint

std::optional<Compression> parse_compression(std::string_view name) {
  if (name == "auto") return Compression::automatic;
  if (name == "none") return Compression::none;
  if (name == "zstd") return Compression::zstd;
  return std::nullopt;
}

SaveResult save(const Contents& contents, const std::filesystem::path& path,
                const SaveOptions& options) {
  if (checkpoint::has_group(options)) return checkpoint::GroupSave(path, options).run(contents);
  aio::Context context(options.io);
  const aio::Path directory = aio::locate(context, path);
  return context.with_statistics(
      [&] { return checkpoint::write(context, contents, directory, options); });
}

} // namespace dscheckpoint
