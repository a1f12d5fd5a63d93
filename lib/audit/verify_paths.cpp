// verify_paths(): a verdict on each thing that the walk finds.
#include "aio/paths.hpp"
#include "aio/rate_limit.hpp"
#include "audit/folder_verdicts.hpp"
#include "audit/nonfinite.hpp"
#include "audit/seal.hpp"
#include "audit/walk.hpp"
#include "base/text.hpp"
#include "checkpoint/repair/diagnosis.hpp"
#include "format/parity.hpp"
#include "format/sealed.hpp"

#include <algorithm>

namespace dscheckpoint {
namespace auditing {
namespace {

void judge_ours(aio::Context& context, bool nonfinite, Verdict& verdict) {
  verdict.format = native_format;
  verdict.checksummed = true;
  std::optional<BlockScan> scan;
  std::vector<checkpoint::ShardFault> unscanned;
  verdict.report =
      checkpoint::diagnose(context, store::Place(verdict.path), [&](const store::Stored& stored) {
        for (const ShardInfo& shard : stored.manifest.shards)
          verdict.size_bytes += format::stored_bytes(shard);
        if (!nonfinite) return checkpoint::BlockWatch();
        scan.emplace(stored.manifest, [&](const checkpoint::PieceVisitor& add) {
          checkpoint::visit_indexed_pieces(context, stored, add, &unscanned);
        });
        return checkpoint::BlockWatch(std::bind_front(&BlockScan::see, &*scan));
      });
  if (scan) verdict.nonfinite = scan->result();
  // A read of the index that has failed only for the scan would leave its counts too low.
  if (verdict.report.ok() && !unscanned.empty()) verdict.report.faults = {unscanned.front().fault};
}

void judge_sealed(aio::Context& context, const aio::Path& sealed, Verdict& verdict) {
  verdict.format = sealed_format;
  verdict.checksummed = true;
  verdict.sealed = sealed;
  verdict.report = Seal(context, store::Place(sealed)).verify(verdict.path);
  verdict.size_bytes = verdict.report.bytes_checked;
}

// Checks only the one file, however many its checkpoint or its seal covers.
void judge_covered(aio::Context& context, const interop::Cover& cover, Verdict& verdict) {
  const aio::Path owner = cover.owner();
  verdict.format = sealed_format;
  verdict.checksummed = true;
  verdict.sealed = owner;
  VerifyReport& report = verdict.report;
  if (format::is_in_place(cover.stored->manifest)) {
    const Seal seal(context, store::Place(owner));
    report = seal.verify(seal.is_of_folder() ? aio::path_below(owner, cover.file->path) : owner);
  } else {
    checkpoint::Verification found =
        checkpoint::verify_shards(context, *cover.stored, cover.shards);
    report = found.report.ok()
                 ? std::move(found.report)
                 : checkpoint::diagnose(
                       context, checkpoint::open_or_recover(context, store::Place(owner)), found);
    report.tensor_count = cover.file->tensors.size();
    report.shard_count = 1;
  }
  verdict.size_bytes = cover.file->size_bytes;
}

// Holds the files of a sharded set or a split file to their covers. Unless the user named the set,
// the walk has found the covers of the files beside it.
void check_covers_of_set(aio::Context& context, const Find& set, std::vector<aio::Path> files,
                         Verdict& verdict) {
  if (set.kind == interop::ForeignKind::sharded_set) files.push_back(set.path);
  std::vector<Fault> faults;
  bool is_all_covered = true;
  for (const aio::Path& file : files) {
    Verdict own{.path = file};
    if (set.named || file.parent_path() != set.path.parent_path()) {
      const std::vector<Fault> failure = faults_of([&] {
        if (const auto cover = interop::find_cover(context, file))
          judge_covered(context, *cover, own);
      });
      if (!failure.empty()) own.report.faults = failure;
    }
    std::ranges::move(own.report.faults, std::back_inserter(faults));
    verdict.report.blocks_checked += own.report.blocks_checked;
    verdict.report.bytes_checked += own.report.bytes_checked;
    is_all_covered = is_all_covered && own.checksummed;
  }
  verdict.checksummed = verdict.checksummed || is_all_covered;
  verdict.report.faults.insert(verdict.report.faults.begin(), faults.begin(), faults.end());
}

void judge_foreign(Session& session, const Find& find, bool nonfinite, Verdict& verdict) {
  const interop::ForeignKind kind = find.kind.value();
  verdict.format = to_string(kind);
  interop::ForeignReport found = check_foreign(session.context, verdict.path, kind);
  verdict.checksummed = found.checksummed;
  verdict.size_bytes = found.size_bytes;
  verdict.report = {.faults = std::move(found.faults),
                    .tensor_count = found.tensor_count,
                    .shard_count = found.members.size(),
                    .bytes_checked = found.bytes_checked};
  if (kind == interop::ForeignKind::sharded_set ||
      (kind == interop::ForeignKind::gguf && !found.members.empty())) {
    check_covers_of_set(session.context, find, std::move(found.members), verdict);
  }
  if (verdict.report.ok() && !verdict.checksummed) verdict.unchecked = std::move(found.unchecked);
  if (!nonfinite || !verdict.ok()) return;
  if (kind == interop::ForeignKind::orbax)
    session.context.warn("the arrays of Orbax are not scanned for NaN and Inf");
  if (!has_readable_tensors(kind)) return;
  verdict.nonfinite = scan_tensors(
      session,
      *interop::foreign_tensors(session.context, {store::Place(verdict.path), kind}, for_audit));
}

Fault nonfinite_fault(const Verdict& verdict) {
  Fault fault{.kind = ErrorKind::flagged,
              .cause = text("NaN or Inf in {}", counted(verdict.nonfinite->size(), "tensor")),
              .operation = "scan",
              .path = to_utf8(verdict.path),
              .advice = "Unless they are meant to be there, use an earlier checkpoint"};
  for (const NonfiniteTensor& tensor : *verdict.nonfinite) fault.tensors.push_back(tensor.name);
  return fault;
}

constexpr std::string_view strict_operation = "strict";

Fault strict_fault(const Verdict& verdict) {
  return {.kind = ErrorKind::flagged,
          .cause = "no checksum covers it",
          .operation = std::string(strict_operation),
          .path = to_utf8(verdict.path),
          .advice = "Give it checksums with `dscheckpoint seal`"};
}

Verdict judge(const Find& find, const IoOptions& io, bool nonfinite) {
  Verdict verdict{
      .path = find.path, .format = std::string(find.unchecked_format), .unchecked = find.unchecked};
  if (!find.unchecked.empty()) return verdict;
  std::vector<Fault>& faults = verdict.report.faults;
  if (find.fault) {
    faults.push_back(*find.fault);
    return verdict;
  }
  Session session(io);
  for (Fault& fault : faults_of([&] {
         if (find.cover) return judge_covered(session.context, *find.cover, verdict);
         if (find.sealed) return judge_sealed(session.context, *find.sealed, verdict);
         find.kind ? judge_foreign(session, find, nonfinite, verdict)
                   : judge_ours(session.context, nonfinite, verdict);
       })) {
    if (fault.path.empty()) fault.path = to_utf8(find.path);
    faults.push_back(std::move(fault));
  }
  if (verdict.nonfinite && !verdict.nonfinite->empty()) faults.push_back(nonfinite_fault(verdict));
  verdict.report.statistics = session.context.statistics();
  return verdict;
}

bool is_folder(const Find& find) {
  if (find.fault || find.cover || !find.unchecked.empty()) return false;
  return !find.kind || is_folder_kind(*find.kind); // nothing lies in a sealed file
}

// Whether a seal or a checkpoint covers it, although it was checked by its own format.
bool has_cover(aio::Context& context, const Find& find) {
  bool found = find_covering_seal(context, find.path).has_value();
  faults_of([&] { found = found || interop::find_cover(context, find.path); });
  return found;
}

bool has_vanished(aio::Context& context, const aio::Path& path) {
  bool gone = false;
  faults_of([&] {
    gone = store::open(context, store::Place(path))->presence() == store::Presence::absent &&
           !store::object_status(context, store::Place(path));
  });
  return gone;
}

} // namespace
} // namespace auditing

std::string_view Verdict::status() const {
  const auto is_strict = [](const Fault& fault) {
    return fault.operation == auditing::strict_operation;
  };
  if (!std::ranges::all_of(report.faults, is_strict)) {
    return to_string(gravest_kind(report.faults));
  }
  return !unchecked.empty() ? "unchecked" : checksummed ? "ok" : "structure_only";
}

void verify_paths(const std::vector<std::filesystem::path>& paths, const VerifyOptions& options,
                  const std::function<void(const Verdict&)>& on_verdict) {
  const IoOptions io = aio::with_rate_limit(options.io, options.max_bytes_per_second);
  aio::Context context(io);
  for (const aio::Path& root : paths) {
    // A seal does not know the tensors of every format, so a scan takes each file by itself.
    const auditing::WalkOptions how{options.recursive, true, options.nonfinite};
    auditing::FolderVerdicts verdicts(on_verdict);
    auditing::walk(context, root, how, [&](const auditing::Find& find) {
      verdicts.move_to(find.path);
      Verdict verdict = auditing::judge(find, context.options(), options.nonfinite);
      if (options.strict && !verdict.checksummed && verdict.report.ok() &&
          !auditing::has_cover(context, find)) {
        verdict.report.faults.push_back(auditing::strict_fault(verdict));
      }
      context.report({"verify", 0, 0});
      // A training run deletes its old steps while we search. What was named must be there, though.
      if (!verdict.report.ok() && !find.named && !find.sealed &&
          auditing::has_vanished(context, find.path)) {
        return false;
      }
      verdicts.add(std::move(verdict), auditing::is_folder(find));
      return true;
    });
    verdicts.finish();
  }
}

} // namespace dscheckpoint
