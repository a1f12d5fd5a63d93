#include "app/verdict_text.hpp"

#include "base/text.hpp"

#include <algorithm>

namespace dscheckpoint::cli {
namespace {

std::string contents_text(const Verdict& verdict) {
  const VerifyReport& report = verdict.report;
  const bool ours = verdict.format == native_format;
  std::string out = ours ? "" : ", " + verdict.format;
  if (verdict.format == "trainer" || verdict.format == "deepspeed")
    return out + ", no file is missing";
  if (verdict.format != "hub-file") out += ", " + counted(report.tensor_count, "tensor");
  if (ours || report.shard_count > 0) {
    out += ", " + counted(report.shard_count, verdict.format == sealed_format ? "file" : "shard");
  }
  if (verdict.checksummed) out += text(", {} checked", human_size(report.bytes_checked));
  return verdict.nonfinite ? out + ", no NaN or Inf" : out;
}

} // namespace

bool has_only_inner_faults(const Verdict& verdict) {
  return verdict.inner_fault_count > 0 && verdict.inner_fault_count == verdict.report.faults.size();
}

Outcome outcome_of(const Verdict& verdict) {
  const VerifyReport& report = verdict.report;
  const std::string_view status = verdict.status();
  if (status == "ok") return {"ok", Tone::good, contents_text(verdict)};
  const Tone doubt = report.ok() ? Tone::doubtful : Tone::bad;
  if (status == "structure_only") return {"structure only", doubt, contents_text(verdict)};
  if (status == "unchecked") {
    return {
        "not checked", doubt,
        text("{}{}, {}", verdict.format.empty() ? "" : ", ", verdict.format, verdict.unchecked)};
  }
  if (status == "incomplete") return {"INCOMPLETE", Tone::bad};
  if (status == "flagged" && has_only_inner_faults(verdict)) {
    return {"FLAGGED", Tone::bad, text(", {} inside it", counted(report.faults.size(), "finding"))};
  }
  if (status == "flagged" && verdict.nonfinite) {
    return {"NOT FINITE", Tone::bad,
            text(", {} of {}", verdict.nonfinite->size(), counted(report.tensor_count, "tensor"))};
  }
  if (status == "flagged")
    return {
        "CHANGED", Tone::bad,
        ", " + counted(
                   report.faults[report.faults.size() - verdict.inner_fault_count - 1].files.size(),
                   "new file")};
  const auto flagged = std::ranges::count(report.faults, ErrorKind::flagged, &Fault::kind);
  return {status == "damaged" ? "DAMAGED" : "NOT VERIFIED", Tone::bad,
          text(", {}{}", counted(report.faults.size() - flagged, "fault"),
               report.repairable                ? ", repairable"
               : has_only_inner_faults(verdict) ? " inside it"
                                                : "")};
}

} // namespace dscheckpoint::cli
