#include "checkpoint/repair/diagnosis.hpp"

#include "base/failure.hpp"
#include "checkpoint/repair/damage_scan.hpp"
#include "checkpoint/repair/manifest_backup.hpp"
#include "format/sealed.hpp"
#include "format/xor_parity.hpp"

#include <algorithm>

namespace dscheckpoint {
namespace checkpoint {
namespace {

bool is_repairable(aio::Context& context, const store::Stored& stored,
                   const std::set<std::size_t>& damaged_shards) {
  return std::ranges::all_of(damaged_shards, [&](std::size_t index) {
    const ShardInfo& shard = stored.manifest.shards[index];
    const std::vector<ShardCopy> own{{stored.directory, shard}};
    if (shard.parity && DamageScan(context, shard, own).enough()) return true;
    return format::xor_shard_for(stored.manifest, index) &&
           DamageScan(context, shard, own, &stored).enough();
  });
}

} // namespace

void warn_of_unpublished(aio::Context& context, const store::Stored& stored) {
  if (!store::is_file_path(stored.directory)) return;
  for (const SealedPart& file : format::sealed_files(stored.manifest)) {
    if (!store::object_status(context, stored.directory / file.name)) continue;
    context.warn(
        text("{}: the sealed file {} is not at its path, so other programs cannot find it. "
             "If no save is running there, run `dscheckpoint repair`",
             to_utf8(stored.directory), quote(file.path)));
  }
}

VerifyReport diagnose(aio::Context& context, const aio::Path& directory,
                      const std::function<BlockWatch(const Manifest&)>& make_watch) {
  const Recovered found = open_or_recover(context, directory);
  warn_of_unpublished(context, found.stored);
  return diagnose(context, found,
                  verify_stored(context, found.stored,
                                make_watch ? make_watch(found.stored.manifest) : BlockWatch()));
}

VerifyReport diagnose(aio::Context& context, const Recovered& found, Verification verification) {
  const std::set<std::size_t> damaged = verification.shards_with_faults(Finding::Part::shard);
  VerifyReport report = std::move(verification.report);
  if (found.fault) report.faults.insert(report.faults.begin(), *found.fault);
  if (report.ok() || !(found.fault || found.stored.manifest.has_spare)) return report;
  try {
    report.repairable = gravest_kind(report.faults) != ErrorKind::incomplete &&
                        is_repairable(context, found.stored, damaged);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupted) throw;
    report.faults.push_back(error.fault());
  }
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
    report = checkpoint::diagnose(context, store::locate(context, path));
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
