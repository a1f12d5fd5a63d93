#include "checkpoint/read/verify.hpp"

#include "aio/location.hpp"
#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "checkpoint/repair/damage_scan.hpp"
#include "checkpoint/repair/manifest_backup.hpp"
#include "format/checksum.hpp"
#include "format/names.hpp"
#include "format/parity.hpp"

#include <algorithm>
#include <deque>
#include <numeric>

namespace dscheckpoint {
namespace checkpoint {
namespace {

struct VerifyJob final : ShardJob {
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

// Runs `work`, which checks a file of this size, and adds its outcome to the report.
void checking_into(VerifyReport& report, std::uint64_t size_bytes,
                   const std::function<void()>& work) {
  try {
    work();
    report.bytes_checked += size_bytes;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupted) throw;
    report.faults.push_back(error.fault());
  }
}

bool is_repairable(aio::Context& context, const Stored& stored, const std::vector<Fault>& faults) {
  const std::set<std::string> names = names_at_fault(faults);
  return gravest_kind(faults) != ErrorKind::incomplete &&
         std::ranges::all_of(stored.manifest.shards, [&](const ShardInfo& shard) {
           if (!names.contains(shard.name)) return true;
           return shard.parity &&
                  DamageScan(context, shard, {stored.directory / shard.name}).enough();
         });
}

} // namespace

void check_parity_file(aio::Context& context, const Stored& stored, const ShardInfo& shard,
                       const std::string& name) {
  const format::ParityShape shape = format::ParityShape::of(shard);
  const auto file = open_recorded(context, stored, name, shape.file_bytes());
  if (!file->direct()) file->drop_cache();
  const auto mismatch = [&](std::uint64_t offset, std::uint64_t size_bytes) {
    Fault fault = damage_in(file->path(), "checksum mismatch in the parity; no tensor is harmed");
    fault.offset = offset;
    fault.bytes_expected = size_bytes;
    return Error(std::move(fault));
  };
  const aio::Buffer table(shape.table_bytes());
  file->read(shape.parity_bytes(), table.bytes());
  if (format::checksum(table.bytes()) != shard.parity.value().table_checksum) {
    throw mismatch(shape.parity_bytes(), table.size());
  }
  const aio::Buffer row(shape.row_bytes);
  for (std::uint64_t start = 0; start < shape.parity_bytes(); start += row.size()) {
    context.report({"parity", start, shape.parity_bytes()});
    file->read(start, row.bytes());
    for (std::uint64_t at = 0; at < row.size(); at += limits::page_bytes) {
      const std::uint64_t index = (shard.size_bytes + start + at) / limits::page_bytes;
      if (!format::page_matches(table.bytes(), shard, index,
                                row.bytes().subspan(at, limits::page_bytes))) {
        throw mismatch(start + at, limits::page_bytes);
      }
    }
  }
}

std::set<std::string> names_at_fault(const std::vector<Fault>& faults) {
  std::set<std::string> names;
  for (const Fault& fault : faults) names.insert(to_utf8(from_utf8(fault.path).filename()));
  return names;
}

VerifyReport verify_shards(aio::Context& context, const Stored& stored,
                           const std::vector<std::size_t>& shards, const BlockWatch& watch) {
  const Manifest& manifest = stored.manifest;
  std::deque<VerifyJob> jobs(manifest.shards.size());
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

  ReadPlan plan{.phase = "verify", .verifying = true};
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
  for (const VerifyJob& job : jobs) {
    report.blocks_checked += job.blocks_checked;
    report.bytes_checked += job.bytes_checked;
  }
  for (const std::size_t index : shards) {
    const ShardInfo& shard = manifest.shards[index];
    if (!shard.parity) continue;
    checking_into(report, format::ParityShape::of(shard).file_bytes(), [&] {
      check_parity_file(context, stored, shard, format::parity_name(shard.name));
    });
  }
  return report;
}

VerifyReport verify_stored(aio::Context& context, const Stored& stored, const BlockWatch& watch) {
  std::vector<std::size_t> all(stored.manifest.shards.size());
  std::iota(all.begin(), all.end(), 0);
  VerifyReport report = verify_shards(context, stored, all, watch);
  if (stored.manifest.has_spare && stored.manifest_bytes > 0) { // a save checks its own spare
    checking_into(report, stored.manifest_bytes, [&] { check_backup(context, stored); });
  }
  return report;
}

VerifyReport verify_in(aio::Context& context, const aio::Path& directory,
                       const std::function<BlockWatch(const Manifest&)>& make_watch) {
  const Recovered found = open_or_recover(context, directory);
  VerifyReport report = verify_stored(
      context, found.stored, make_watch ? make_watch(found.stored.manifest) : BlockWatch());
  if (found.fault) report.faults.insert(report.faults.begin(), *found.fault);
  if (report.ok() || !(found.fault || found.stored.manifest.has_spare)) return report;
  checking_into(report, 0,
                [&] { report.repairable = is_repairable(context, found.stored, report.faults); });
  for (Fault& fault : report.faults) {
    if (report.repairable && fault.kind == ErrorKind::damaged) {
      fault.advice = "Run `dscheckpoint repair` on the checkpoint";
    }
  }
  return report;
}

} // namespace checkpoint

VerifyReport verify(const std::filesystem::path& path, const IoOptions& options) {
  aio::Context context(options);
  VerifyReport report;
  try {
    report = checkpoint::verify_in(context, aio::locate(context, path));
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
