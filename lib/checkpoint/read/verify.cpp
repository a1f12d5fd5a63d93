#include "checkpoint/read/verify.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/read/piece_index.hpp"
#include "checkpoint/read/small_files.hpp"
#include "dscheckpoint/aio.hpp"
#include "format/checksum.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/parity.hpp"
#include "format/sealed.hpp"
#include "store/sealed_scope.hpp"

#include <algorithm>
#include <deque>
#include <numeric>

namespace dscheckpoint::checkpoint {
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
    bytes_checked += is_sealed ? block.stored_bytes : round_up(block.stored_bytes);
    return round_up(block.stored_bytes);
  }

  std::size_t shard = 0;
  bool is_sealed = false; // a sealed file does not store its blocks' padding
  const BlockWatch* watch = nullptr;
  std::uint64_t used_bytes = 0; // how far into the stream the manifest's extents reach
  std::atomic<std::uint64_t> blocks_checked{0};
  std::atomic<std::uint64_t> bytes_checked{0};
};

// Runs `work`, which checks one object, and adds the object's size or fault to `verification`.
void checking_into(Verification& verification, Finding::Part part, std::size_t shard,
                   std::uint64_t size_bytes, const std::function<void()>& work) {
  try {
    work();
    verification.report.bytes_checked += size_bytes;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupted) throw;
    verification.report.faults.push_back(error.fault());
    verification.findings.push_back({part, shard, loses_bytes(error)});
  }
}

void check_backup(aio::Context& context, const store::Stored& stored) {
  const store::Place path = stored.directory / format::backup_name(stored.manifest.id);
  const std::string encoded = store::read_manifest_text(context, path);
  if (encoded.starts_with(stored.stamp) && format::matches_stamp(encoded)) return;
  check_not_replaced(context, stored);
  throw Error(damage_in(path, text("the spare manifest is {}; no tensor is harmed",
                                   encoded.empty() ? "missing or empty" : "damaged")));
}

// Checks the sealed files in scope that `wanted` accepts. If `wanted` is null, checks all of those,
// and also the shards that cover no sealed file.
Verification verify_covered(aio::Context& context, const store::Stored& stored,
                            const std::function<bool(const std::string&)>& wanted,
                            const BlockWatch& watch) {
  const Manifest& manifest = stored.manifest;
  store::SealScope scope(context, stored);
  const auto counts = [&](const std::string& path) {
    return (!wanted || wanted(path)) && scope.covers(path);
  };
  std::vector<std::size_t> shards;
  for (std::size_t index = 0; index < manifest.shards.size(); ++index) {
    const std::optional<SealedPart>& part = manifest.shards[index].sealed;
    if (part ? counts(part->path) : !wanted) shards.push_back(index);
  }
  Verification verification = verify_shards(context, stored, shards, watch);
  for (std::size_t index = 0; index < manifest.files.size(); ++index) {
    const FileInfo& file = manifest.files[index];
    if (!format::is_small(file) || !counts(file.path)) continue;
    checking_into(verification, Finding::Part::small_file, index, file.size_bytes,
                  [&] { read_small_file(context, stored, file, {.from_storage = true}); });
  }
  return verification;
}

} // namespace

std::string name_of(const Manifest& manifest, const Finding& finding) {
  if (finding.part == Finding::Part::manifest_backup) return format::backup_name(manifest.id);
  if (finding.part == Finding::Part::small_file) return manifest.files[finding.shard].path;
  const ShardInfo& shard = manifest.shards[finding.shard];
  if (finding.part == Finding::Part::parity) return format::parity_name(shard.name);
  return shard.sealed ? shard.sealed->path : shard.name;
}

void check_parity_file(aio::Context& context, const store::Stored& stored, const ShardInfo& shard,
                       const std::string& name) {
  const format::ParityShape shape = format::ParityShape::of(shard);
  const auto file = open_recorded(context, stored, name, shape.file_bytes(),
                                  {.bulk = true, .from_storage = true});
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

std::set<std::size_t> Verification::shards_with_faults(Finding::Part part) const {
  std::set<std::size_t> shards;
  for (const Finding& finding : findings) {
    if (finding.part == part) shards.insert(finding.shard);
  }
  return shards;
}

Verification verify_shards(aio::Context& context, const store::Stored& stored,
                           const std::vector<std::size_t>& shards, const BlockWatch& watch) {
  const Manifest& manifest = stored.manifest;
  std::deque<VerifyJob> jobs(manifest.shards.size());
  const auto note_use = [&](const std::vector<Extent>& extents) {
    for (const Extent& extent : extents) {
      if (extent.size_bytes == 0) continue;
      std::uint64_t& used = jobs[extent.shard].used_bytes;
      used = std::max(used, extent.offset + extent.size_bytes);
    }
  };
  for (const TensorInfo& tensor : manifest.tensors) {
    for (const Piece& piece : tensor.pieces) note_use(piece.data);
  }
  for (const FileInfo& file : manifest.files) note_use(file.data);
  note_use(manifest.index.segments);
  std::vector<ShardFault> index_faults;
  // A check of only some shards is about their bytes, and does not read the others' segments.
  if (shards.size() == manifest.shards.size()) {
    visit_indexed_pieces(
        context, stored, [&](std::size_t /*tensor*/, const Piece& piece) { note_use(piece.data); },
        &index_faults);
  }

  ReadPlan plan{.phase = "verify", .verifying = true};
  for (const std::size_t index : shards) {
    const ShardInfo& shard = manifest.shards[index];
    jobs[index].shard = index;
    jobs[index].is_sealed = shard.sealed.has_value();
    jobs[index].watch = &watch;
    plan.jobs.emplace_back(index, &jobs[index]);
    plan.total_bytes +=
        shard.size_bytes - format::shard_header_bytes - format::table_bytes(shard.block_count);
  }
  Verification verification{{.tensor_count = manifest.tensors.size(),
                             .shard_count = shards.size(),
                             .bytes_checked = stored.manifest_bytes},
                            {},
                            shards};
  VerifyReport& report = verification.report;
  std::vector<ShardFault> faults = read_shards(context, stored, plan);
  std::set<std::size_t> faulty; // such a shard explains why its segment could not be read
  for (const ShardFault& found : faults) faulty.insert(found.shard);
  std::ranges::copy_if(index_faults, std::back_inserter(faults),
                       [&](const ShardFault& found) { return !faulty.contains(found.shard); });
  for (ShardFault& found : faults) {
    if (format::is_in_place(manifest) && !manifest.shards[found.shard].sealed) {
      found.fault.files.clear(); // a pack holds only copies, so the files are unharmed
    }
    report.faults.push_back(std::move(found.fault));
    verification.findings.push_back({Finding::Part::shard, found.shard, found.loses_bytes});
  }
  for (const VerifyJob& job : jobs) {
    report.blocks_checked += job.blocks_checked;
    report.bytes_checked += job.bytes_checked;
  }
  for (const std::size_t index : shards) {
    const ShardInfo& shard = manifest.shards[index];
    if (!shard.parity) continue;
    const std::uint64_t size_bytes = format::ParityShape::of(shard).file_bytes();
    checking_into(verification, Finding::Part::parity, index, size_bytes, [&] {
      check_parity_file(context, stored, shard, format::parity_name(shard.name));
    });
  }
  return verification;
}

Verification verify_stored(aio::Context& context, const store::Stored& stored,
                           const BlockWatch& watch) {
  Verification verification = verify_covered(context, stored, nullptr, watch);
  // `manifest_bytes` is 0 before the commit, when the save checks its own spare manifest.
  if (stored.manifest.has_spare && stored.manifest_bytes > 0) {
    checking_into(verification, Finding::Part::manifest_backup, 0, stored.manifest_bytes,
                  [&] { check_backup(context, stored); });
  }
  return verification;
}

Verification verify_sealed_files(aio::Context& context, const store::Stored& stored,
                                 const std::function<bool(const std::string& path)>& wanted) {
  return verify_covered(context, stored, wanted, {});
}

} // namespace dscheckpoint::checkpoint
