#include "dscheckpoint/copy.hpp"

#include "app/command.hpp"
#include "base/text.hpp"

namespace dscheckpoint::cli {
namespace {

constexpr const char* copy_details = R"(
SRC is a checkpoint, or a run whose missing steps are copied. Either side may be a folder or
a bucket. Every block is checked on the way, and each checkpoint is committed as by `save`.
A step that is there already is read, and copied again if it is damaged.
After an interruption, the same command goes on from the shards that were finished.

Examples:
  dscheckpoint copy gpt2.ckpt s3://models/gpt2
  dscheckpoint copy s3://runs/gpt2 runs/gpt2
)";

class CopyCommand final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("SRC DST", 2, 2);
    syntax.details = copy_details;
    syntax.flag("--overwrite", "Replace another checkpoint that is there", options_.overwrite);
    syntax.flag("--verify", "Read everything back before the commit", options_.verify);
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    report.field("path", operands[0]);
    report.field("destination", operands[1]);
    options_.io = io;
    const CopyResult result =
        copy_checkpoints(from_utf8(operands[0]), from_utf8(operands[1]), options_);
    report.add_statistics(result.statistics);
    report.field("copied_count", result.copied_count);
    report.field("present_count", result.present_count);
    report.field("stored_bytes", result.stored_bytes);
    report.field("reused_bytes", result.reused_bytes);
    std::string line = text("copied {} to {}: {}", counted(result.copied_count, "checkpoint"),
                            operands[1], human_size(result.stored_bytes));
    if (result.reused_bytes > 0) line += text(" ({} found there)", human_size(result.reused_bytes));
    if (result.present_count > 0)
      line += text("; {} there already", counted(result.present_count, "step"));
    report.line(line);
  }

private:
  CopyOptions options_;
};

} // namespace

std::unique_ptr<Command> copy_command() { return std::make_unique<CopyCommand>(); }

} // namespace dscheckpoint::cli
