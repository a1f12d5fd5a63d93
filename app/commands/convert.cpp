#include "app/command.hpp"
#include "app/export_options.hpp"
#include "base/text.hpp"
#include "dscheckpoint/audit.hpp"

namespace dscheckpoint::cli {
namespace {

constexpr const char* convert_details = R"(
SRC is a torch.distributed.checkpoint folder, or anything else that inspect takes.
A DEST that ends in .safetensors or .npz becomes one file with the tensors.
Any other DEST becomes a checkpoint with the whole state. No pickle is run.

Examples:
  dscheckpoint convert dcp/step-900 step-900.ckpt
  dscheckpoint convert dcp/step-900 model.safetensors --only 'model.*' --strip-prefix model.
  dscheckpoint convert lightning.ckpt weights.safetensors --skip-unknown
)";

class ConvertCommand final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("SRC DEST", 2, 2);
    syntax.details = convert_details;
    declare_export_options(syntax, options_.output);
    syntax.flag("--skip-unknown", "Of a pickled class that is not known, keep only its tensors",
                options_.skip_unknown);
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    report.field("path", operands[0]);
    report.field("destination", operands[1]);
    options_.output.io = io;
    const ExportResult result = convert(from_utf8(operands[0]), from_utf8(operands[1]), options_);
    add_export_fields(result, report);
    report.line(text("converted {} to {}: {}, {}, {}", operands[0], operands[1],
                     counted(result.tensor_count, "tensor"), human_size(result.size_bytes),
                     report.timing(result.size_bytes)));
  }

private:
  ConvertOptions options_;
};

} // namespace

std::unique_ptr<Command> convert_command() { return std::make_unique<ConvertCommand>(); }

} // namespace dscheckpoint::cli
