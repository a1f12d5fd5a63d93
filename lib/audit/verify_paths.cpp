// verify_paths(): a verdict on each thing that the walk finds.
#include "aio/paths.hpp"
#include "aio/rate_limit.hpp"
#include "audit/nonfinite.hpp"
#include "audit/walk.hpp"
#include "base/text.hpp"
#include "checkpoint/repair/diagnosis.hpp"

namespace dscheckpoint {
namespace auditing {
namespace {

void judge_ours(aio::Context& context, bool nonfinite, Verdict& verdict) {
  verdict.format = native_format;
  verdict.checksummed = true;
  std::optional<BlockScan> scan;
  verdict.report = checkpoint::diagnose(context, verdict.path, [&](const Manifest& manifest) {
    if (!nonfinite) return checkpoint::BlockWatch();
    return checkpoint::BlockWatch(std::bind_front(&BlockScan::see, &scan.emplace(manifest)));
  });
  if (scan) verdict.nonfinite = scan->result();
}

void judge_foreign(Session& session, interop::ForeignKind kind, bool nonfinite, Verdict& verdict) {
  verdict.format = to_string(kind);
  interop::ForeignReport found = check_foreign(session.context, verdict.path, kind);
  verdict.checksummed = found.checksummed;
  verdict.report = {.faults = std::move(found.faults),
                    .tensor_count = found.tensor_count,
                    .shard_count = found.members.size(),
                    .bytes_checked = found.bytes_checked};
  if (!nonfinite || !verdict.report.ok()) return;
  verdict.nonfinite = scan_tensors(session, *open_tensors(session.context, verdict.path, kind));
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

Verdict judge(const Find& find, const IoOptions& io, bool nonfinite) {
  Verdict verdict{.path = find.path};
  std::vector<Fault>& faults = verdict.report.faults;
  if (find.fault) {
    faults.push_back(*find.fault);
    return verdict;
  }
  Session session(io);
  for (Fault& fault : faults_of([&] {
         find.kind ? judge_foreign(session, *find.kind, nonfinite, verdict)
                   : judge_ours(session.context, nonfinite, verdict);
       })) {
    if (fault.path.empty()) fault.path = to_utf8(find.path);
    faults.push_back(std::move(fault));
  }
  if (verdict.nonfinite && !verdict.nonfinite->empty()) faults.push_back(nonfinite_fault(verdict));
  verdict.report.statistics = session.context.statistics();
  return verdict;
}

bool has_vanished(aio::Context& context, const aio::Path& path) {
  bool gone = false;
  faults_of([&] {
    gone = store::open(context, path)->presence() == store::Presence::absent &&
           !store::object_status(context, path);
  });
  return gone;
}

} // namespace
} // namespace auditing

void verify_paths(const std::vector<std::filesystem::path>& paths, const VerifyOptions& options,
                  const std::function<void(const Verdict&)>& on_verdict) {
  const IoOptions io = aio::with_rate_limit(options.io, options.max_bytes_per_second);
  aio::Context context(io);
  for (const aio::Path& root : paths) {
    auditing::walk(context, root, options.recursive, [&](const auditing::Find& find) {
      const Verdict verdict = auditing::judge(find, context.options(), options.nonfinite);
      context.report({"verify", 0, 0});
      // A training run deletes its old steps while we search. What was named must be there, though.
      if (!verdict.report.ok() && !find.named && auditing::has_vanished(context, find.path)) {
        return false;
      }
      on_verdict(verdict);
      return true;
    });
  }
}

} // namespace dscheckpoint
