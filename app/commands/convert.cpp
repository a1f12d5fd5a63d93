#include "app/command.hpp"
#include "app/convert_options.hpp"

namespace dscheckpoint::cli {
namespace {

constexpr const char* convert_details = R"(
SRC is anything that inspect takes, a run's folder, or a folder of DeepSpeed's, whose ZeRO
partitions are merged into fp32 weights. No pickle is run.
A DEST that ends in .safetensors or .npz becomes one file with the tensors.
One that ends in .pt, .pth or .bin becomes a torch file with the whole state.
Any other DEST becomes a checkpoint with the whole state.

Examples:
  dscheckpoint convert dcp/step-900 step-900.ckpt
  dscheckpoint convert dcp/step-900 model.safetensors --only 'model.*' --strip-prefix model.
  dscheckpoint convert runs/gpt2 best.pt --step best
  dscheckpoint convert runs/zero3 release/ --config-from models/llama --dtype bf16
  dscheckpoint convert out/checkpoint-500 stock/checkpoint-500 --native
)";

class ConvertCommand final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("SRC DEST", 2, 2);
    syntax.details = convert_details;
    declare_convert_options(syntax, options_);
    syntax.value("--native", "", "Write what the framework would have, without its adapter",
                 [this](const std::string&) { choose_layout(options_, Layout::native); });
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    report.field("path", operands[0]);
    report.field("destination", operands[1]);
    options_.output.io = io;
    const ExportResult result = convert(from_utf8(operands[0]), from_utf8(operands[1]), options_);
    report_conversion("converted", result, operands[1], report);
  }

private:
  ConvertOptions options_;
};

} // namespace

std::unique_ptr<Command> convert_command() { return std::make_unique<ConvertCommand>(); }

} // namespace dscheckpoint::cli
