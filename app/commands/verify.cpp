#include "app/command.hpp"
#include "app/json_fields.hpp"
#include "base/failure.hpp"
#include "dscheckpoint/audit.hpp"

#include <algorithm>
#include <array>

namespace dscheckpoint::cli {
namespace {

constexpr const char* verify_details = R"(
A PATH is a checkpoint, a torch, NumPy or safetensors file, the index of a sharded set,
or a folder of such. A file without checksums is called "structure only", never "ok".

Writes nothing, reads past the page cache, goes on after a fault, and lists each damaged
block with its file, offset and tensors. The exit code is that of the gravest fault found.

Examples:
  dscheckpoint verify gpt2.ckpt
  dscheckpoint verify --nonfinite model.pt
  dscheckpoint verify --recursive runs/ --rate-limit 200M --json
)";

struct Status {
  std::string_view key;   // in JSON
  std::string_view words; // in the summary
};

constexpr std::array<Status, 7> statuses{{{"ok", "ok"},
                                          {"structure_only", "structure only"},
                                          {"flagged", "with NaN or Inf"},
                                          {"damaged", "damaged"},
                                          {"incomplete", "incomplete"},
                                          {"io", "unreadable"},
                                          {"usage", "unsupported"}}};

std::string_view status_of(const Verdict& verdict) {
  if (!verdict.report.ok()) return to_string(gravest_kind(verdict.report.faults));
  return verdict.checksummed ? "ok" : "structure_only";
}

std::string soundness(const Verdict& verdict) {
  const VerifyReport& report = verdict.report;
  const bool ours = verdict.format == native_format;
  std::string out = verdict.checksummed ? "ok" : "structure only";
  if (!ours) out += ", " + verdict.format;
  out += ", " + counted(report.tensor_count, "tensor");
  if (ours || report.shard_count > 0) out += ", " + counted(report.shard_count, "shard");
  if (verdict.checksummed) out += text(", {} checked", human_size(report.bytes_checked));
  return verdict.nonfinite ? out + ", no NaN or Inf" : out;
}

std::string outcome(const Verdict& verdict) {
  const VerifyReport& report = verdict.report;
  if (report.ok()) return soundness(verdict);
  const auto flagged = std::ranges::count(report.faults, ErrorKind::flagged, &Fault::kind);
  const std::string faults =
      counted(report.faults.size() - flagged, "fault") + (report.repairable ? ", repairable" : "");
  switch (gravest_kind(report.faults)) {
  case ErrorKind::damaged: return "DAMAGED, " + faults;
  case ErrorKind::incomplete: return "INCOMPLETE";
  case ErrorKind::flagged:
    return text("NOT FINITE, {} of {}", verdict.nonfinite->size(),
                counted(report.tensor_count, "tensor"));
  default: return "NOT VERIFIED, " + faults;
  }
}

void write_nonfinite(json::Writer& out, const std::vector<NonfiniteTensor>& tensors) {
  out.begin_array();
  for (const NonfiniteTensor& tensor : tensors) {
    out.begin_object();
    out.key("name").string(tensor.name);
    out.key("dtype").string(to_string(tensor.dtype));
    out.key("element_count").whole(tensor.element_count);
    out.key("nan_count").whole(tensor.nan_count);
    out.key("inf_count").whole(tensor.inf_count);
    out.end_object();
  }
  out.end_array();
}

void write_verdict(json::Writer& out, const Verdict& verdict) {
  const VerifyReport& report = verdict.report;
  out.begin_object();
  out.key("path").string(to_utf8(verdict.path));
  string_or_null(out.key("format"), verdict.format);
  out.key("ok").boolean(report.ok());
  out.key("status").string(status_of(verdict));
  out.key("checksummed").boolean(verdict.checksummed);
  out.key("repairable").boolean(report.repairable);
  out.key("tensor_count").whole(report.tensor_count);
  out.key("shard_count").whole(report.shard_count);
  out.key("blocks_checked").whole(report.blocks_checked);
  out.key("bytes_checked").whole(report.bytes_checked);
  out.key("nonfinite");
  verdict.nonfinite ? write_nonfinite(out, *verdict.nonfinite) : static_cast<void>(out.null());
  write_json(out.key("statistics"), report.statistics);
  write_json(out.key("faults"), report.faults);
  out.end_object();
}

class Verify final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("PATH...", 1, Syntax::any_number);
    syntax.details = verify_details;
    syntax.flag("--recursive", "Verify every checkpoint in or below each PATH", options_.recursive);
    syntax.flag("--nonfinite", "Also count NaN and Inf in each tensor", options_.nonfinite);
    syntax.value("--rate-limit", "SIZE", "Read at most SIZE a second (0: no limit)",
                 [this](std::string_view spelling) {
                   if (spelling.ends_with("/s")) spelling.remove_suffix(2);
                   options_.max_bytes_per_second = parse_size(spelling);
                 });
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    const std::vector<std::filesystem::path> paths = expand_paths(operands);
    options_.io = io;
    json::Writer results;
    results.begin_array();
    verify_paths(paths, options_, [&](const Verdict& verdict) {
      report.add_statistics(verdict.report.statistics);
      report.add_faults(verdict.report.faults);
      if (report.json) write_verdict(results, verdict);
      ++counts_[status_of(verdict)];
      ++total_count_;
      repairable_count_ += verdict.report.repairable ? 1 : 0;
      bytes_read_ += verdict.report.statistics.bytes_read;
      const bool alone = paths.size() == 1 && verdict.path / "" == paths[0] / "";
      print(verdict, alone && !options_.recursive, report);
    });
    report.field("checkpoints", std::move(results.end_array()));
    summarize(report);
  }

private:
  void print(const Verdict& verdict, bool alone, Report& report) const {
    const bool timed = alone && verdict.report.ok();
    report.line(text("{}: {}{}", to_utf8(verdict.path), outcome(verdict),
                     timed ? ", " + report.timing(bytes_read_) : ""));
    if (!verdict.nonfinite) return;
    for (const NonfiniteTensor& tensor : *verdict.nonfinite) {
      report.line(text("  {}: {} NaN and {} Inf in {}", tensor.name, tensor.nan_count,
                       tensor.inf_count, counted(tensor.element_count, "element")));
    }
  }

  void summarize(Report& report) {
    json::Writer summary;
    summary.begin_object().key("total").whole(total_count_);
    std::string line = text("{} of {} ok", counts_["ok"], counted(total_count_, "checkpoint"));
    for (const auto& [key, words] : statuses) {
      summary.key(key).whole(counts_[key]);
      if (key != "ok" && counts_[key] > 0) line += text(", {} {}", counts_[key], words);
    }
    summary.key("repairable").whole(repairable_count_).end_object();
    report.field("summary", std::move(summary));
    if (repairable_count_ > 0) line += text("; {} repairable", repairable_count_);
    if (total_count_ > 1 || options_.recursive) {
      report.line(
          text("{}; {} read, {}", line, human_size(bytes_read_), report.timing(bytes_read_)));
    }
  }

  VerifyOptions options_;
  std::map<std::string_view, std::uint64_t> counts_; // by status
  std::uint64_t total_count_ = 0;
  std::uint64_t repairable_count_ = 0;
  std::uint64_t bytes_read_ = 0;
};

} // namespace

std::unique_ptr<Command> verify_command() { return std::make_unique<Verify>(); }

} // namespace dscheckpoint::cli
