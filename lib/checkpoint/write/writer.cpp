#include "checkpoint/write/writer.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "checkpoint/read/verify.hpp"
#include "checkpoint/write/incremental.hpp"
#include "checkpoint/write/parity_writer.hpp"
#include "checkpoint/write/shard_writer.hpp"
#include "checkpoint/write/sources.hpp"
#include "checkpoint/write/xor_writer.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/segment.hpp"
#include "store/manifest.hpp"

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

// Returns the content size for each shard. If the store takes only one write at a time per object,
// the size is chosen to give each worker its own shard.
std::uint64_t shard_bytes_for(const aio::Context& context, const store::Traits& traits,
                              const std::vector<PlannedBlock*>& blocks,
                              const SaveOptions& options) {
  constexpr std::uint64_t smallest_share = std::uint64_t{32} << 20;
  const std::size_t block_bytes = context.options().block_size_bytes;
  std::uint64_t total = 0;
  for (const PlannedBlock* block : blocks) total += block->size_bytes;
  const std::uint64_t limit = options.shard_size_bytes;
  if (options.parity > 0) return shard_bytes_with_parity(total, limit, block_bytes, options.parity);
  if (!traits.serial_writes) return limit;
  const std::uint64_t share = total / context.staffing(blocks.size(), block_bytes).workers;
  return std::min(limit, std::max(smallest_share, share + block_bytes));
}

void read_back(aio::Context& context, const store::Stored& stored) {
  VerifyReport report = verify_stored(context, stored).report;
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

void sign(Manifest& manifest, const Destination& destination) {
  manifest.id = destination.transaction.id();
  manifest.created = time_now();
  manifest.writer = text("dscheckpoint {}", version());
}

format::ManifestSize size_of_entries(const aio::Context& context, const ManifestBuilder& builder,
                                     const SaveOptions& options) {
  std::uint64_t total = 0;
  for (const Item& item : builder.items) total += item.data->size_bytes();
  const std::uint64_t limit = options.shard_size_bytes;
  const std::uint64_t block_bytes = context.options().block_size_bytes;
  const std::uint64_t shard_bytes =
      options.parity > 0 ? shard_bytes_with_parity(total, limit, block_bytes, options.parity)
                         : limit;
  format::ManifestSize size;
  size.add_shards(divide_up(total, shard_bytes) + builder.sealed.size(), options.parity > 0);
  size.add_files(builder.manifest.files);
  return size;
}

Written write_data(aio::Context& context, const Destination& destination, const Contents& contents,
                   ManifestBuilder& builder, const SaveOptions& options, bool is_indexed) {
  BlockPlan block_plan(builder, std::min<std::uint64_t>(context.options().block_size_bytes,
                                                        round_down(options.shard_size_bytes)));
  std::vector<PlannedBlock*> blocks = block_plan.unsealed_blocks();
  std::vector<ShardInfo> reused;
  if (!options.base.empty()) {
    reused =
        reuse_shards(context, destination, block_plan, options.base, blocks, options.parity > 0);
  }
  const std::uint64_t shard_bytes =
      shard_bytes_for(context, destination.transaction.traits(), blocks, options);
  // A sealed file is split among several shards only to bound the memory that parity needs.
  const auto part_bytes = [&](std::uint64_t file_bytes) {
    if (options.parity == 0) return file_bytes;
    return shard_bytes_with_parity(file_bytes, options.shard_size_bytes,
                                   context.options().block_size_bytes, options.parity);
  };
  std::vector<PlannedShard> shards;
  block_plan.place_sealed(part_bytes, reused.size(), shards);
  place_in_shards(blocks, shard_bytes, reused.size(), shards);
  block_plan.record_extents();
  std::string segment(is_indexed ? format::segment_bytes(builder.manifest.tensors) : 0, '\0');
  const Data segment_data(segment.data(), segment.size());
  const Item segment_item{&segment_data, DType::u8, nullptr, false, nullptr};
  Extent segment_place;
  if (!segment.empty()) {
    segment_place = block_plan.append(segment_item, shard_bytes, reused.size(), shards);
    std::ranges::copy(format::encode_segment(builder.manifest.tensors, segment_place.shard),
                      segment.begin());
  }

  const format::ParityPlan parity = plan_parity(reused, shards, options.parity);
  SaveOptions of_shards = options;
  of_shards.parity = parity.own_share;

  store::Stored stored{destination.directory, std::move(builder.manifest)};
  Manifest& manifest = stored.manifest;
  sign(manifest, destination);
  manifest.shards = reused;
  for (ShardInfo& shard : write_shards(context, destination, block_plan, shards, of_shards)) {
    manifest.shards.push_back(std::move(shard));
  }
  add_xor_shard(context, destination, parity, stored);
  check_sources_unchanged(context, contents);
  format::check_extents(manifest);
  if (options.verify) read_back(context, stored);
  if (is_indexed) manifest.index.segments = {segment_place};
  Written written{std::move(manifest)};
  for (const ShardInfo& shard : reused) written.reused_bytes += format::stored_bytes(shard);
  return written;
}

SaveResult stage(aio::Context& context, const Destination& destination, Written& written,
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
    const std::string name = format::backup_name(manifest.id);
    write_manifest_copy(*destination.transaction.create(name, {}), encoded);
    if (options.verify) check_manifest_copy(context, destination.directory / name, encoded);
  }
  destination.transaction.stage(encoded, options.verify);
  context.report({"save", result.content_bytes, result.content_bytes});
  if (options.run && options.run->before_commit) options.run->before_commit();
  return result;
}

void write_manifest_copy(store::ObjectWriter& out, std::string_view encoded) {
  out.append(bytes_of(encoded));
  out.finish();
}

void check_manifest_copy(aio::Context& context, const store::Place& path,
                         std::string_view encoded) {
  if (store::read_manifest_text(context, path) != encoded) {
    throw Error(damage_in(path, "it does not read back as it was written"));
  }
}

} // namespace checkpoint

std::optional<Compression> parse_compression(std::string_view name) {
  if (name == "auto") return Compression::automatic;
  if (name == "none") return Compression::none;
  if (name == "zstd") return Compression::zstd;
  return std::nullopt;
}

} // namespace dscheckpoint
