#include "app/command.hpp"
#include "app/html_report.hpp"
#include "app/json_fields.hpp"
#include "app/verdict_text.hpp"
#include "base/failure.hpp"
#include "dscheckpoint/audit.hpp"

namespace dscheckpoint::cli {
namespace {

constexpr const char* verify_details = R"(
A PATH is a checkpoint; a sealed folder or file; a torch, NumPy, GGUF or safetensors file;
a folder of DCP, Orbax, Trainer or DeepSpeed; a Hugging Face cache; or a folder of such.
A folder's verdict includes all that lies in it. What has no checksums is called
"structure only", never "ok".

Changes nothing, reads past the page cache, goes on after a fault, and lists each damaged
block with its file, offset and tensors. The exit code is that of the gravest fault found.

Examples:
  dscheckpoint verify gpt2.ckpt
  dscheckpoint verify --nonfinite model.pt
  dscheckpoint verify --recursive runs/ --rate-limit 200M --json
  dscheckpoint verify --recursive /data --strict --report audit.html
)";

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
  out.key("ok").boolean(verdict.ok());
  out.key("status").string(verdict.status());
  string_or_null(out.key("unchecked"), verdict.unchecked);
  out.key("checksummed").boolean(verdict.checksummed);
  out.key("repairable").boolean(report.repairable);
  out.key("edited").strings(report.edited);
  out.key("enclosed").boolean(verdict.enclosed);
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
    syntax.flag("--strict", "Fail on anything that no checksum covers", options_.strict);
    syntax.value("--report", "FILE", "Also write the results as one HTML page",
                 [this](const std::string& path) { page_path_ = from_utf8(path); });
    syntax.value("--rate-limit", "SIZE", "Read at most SIZE a second (0: no limit)",
                 [this](std::string_view spelling) {
                   if (spelling.ends_with("/s")) spelling.remove_suffix(2);
                   options_.max_bytes_per_second = parse_size(spelling);
                 });
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    const std::vector<std::filesystem::path> paths = expand_paths(operands);
    options_.io = io;
    std::optional<HtmlReport> page;
    if (page_path_) page.emplace(*page_path_, operands);
    json::Writer results;
    results.begin_array();
    verify_paths(paths, options_, [&](const Verdict& verdict) {
      report.add_statistics(verdict.report.statistics);
      if (!verdict.enclosed) report.add_faults(verdict.report.faults);
      if (report.json) write_verdict(results, verdict);
      if (page) page->add(verdict);
      ++counts_[verdict.status()];
      ++total_count_;
      has_new_files_ = has_new_files_ || (verdict.status() == "flagged" && !verdict.nonfinite &&
                                          !has_only_inner_faults(verdict));
      repairable_count_ += verdict.report.repairable ? 1 : 0;
      bytes_read_ += verdict.report.statistics.bytes_read;
      const bool alone = paths.size() == 1 && verdict.path / "" == paths[0] / "";
      print(verdict, alone && !options_.recursive, report);
    });
    report.field("checkpoints", std::move(results.end_array()));
    summarize(report);
    if (page) page->write();
  }

private:
  void print(const Verdict& verdict, bool alone, Report& report) const {
    const bool timed = alone && verdict.ok();
    const Outcome outcome = outcome_of(verdict);
    report.line(to_utf8(verdict.path) + ": ", outcome.word, outcome.tone,
                outcome.details + (timed ? ", " + report.timing(bytes_read_) : ""));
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
      if (key == "ok" || counts_[key] == 0) continue;
      line += text(", {} {}", counts_[key],
                   key == "flagged" && !has_new_files_ ? "with NaN or Inf" : words);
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
  std::optional<std::filesystem::path> page_path_;
  bool has_new_files_ = false;
  std::map<std::string_view, std::uint64_t> counts_; // by status
  std::uint64_t total_count_ = 0;
  std::uint64_t repairable_count_ = 0;
  std::uint64_t bytes_read_ = 0;
};

} // namespace

std::unique_ptr<Command> verify_command() { return std::make_unique<Verify>(); }

} // namespace dscheckpoint::cli
