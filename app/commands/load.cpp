#include "app/command.hpp"
#include "app/export_options.hpp"
#include "base/text.hpp"
#include "dscheckpoint/audit.hpp"

namespace dscheckpoint::cli {
namespace {

constexpr const char* load_details = R"(
A DEST that ends in .safetensors or .npz becomes one file with the tensors.
Any other DEST is a folder, and gets the saved files back byte for byte.

Examples:
  dscheckpoint load gpt2.ckpt restored/
  dscheckpoint load llama.ckpt merged.safetensors
  dscheckpoint load gpt2.ckpt first.safetensors --only 'h.0.*' --strip-prefix h.0.
  dscheckpoint load llama.ckpt resharded/model.safetensors --max-file-size 5GB
  dscheckpoint load damaged.ckpt rescued.safetensors --salvage
)";

void report_losses(const SalvageResult& result, Report& report) {
  report.add_faults(result.faults);
  report.field("lost_tensors", json::Writer().strings(result.lost_tensors));
  report.field("lost_files", json::Writer().strings(result.lost_files));
  report.field("repairable", json::Writer().boolean(result.repairable));
  for (const std::string& name : result.lost_tensors) report.line("lost tensor " + name);
  for (const std::string& path : result.lost_files) report.line("lost file   " + path);
}

std::string salvage_text(const SalvageResult& result, std::string_view checkpoint,
                         std::string_view destination) {
  const ExportResult& written = result.written;
  const std::string saved =
      written.file_count == 0
          ? text("salvaged nothing from {}", checkpoint)
          : text("salvaged {} to {}: {}, {}, {}", checkpoint, destination,
                 counted(written.tensor_count, "tensor"), counted(written.file_count, "file"),
                 human_size(written.size_bytes));
  return text("{}; LOST {} and {}{}", saved, counted(result.lost_tensors.size(), "tensor"),
              counted(result.lost_files.size(), "file"),
              result.repairable ? "; 'dscheckpoint repair' can rebuild the checkpoint" : "");
}

class Load final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("CKPT DEST", 2, 2);
    syntax.details = load_details;
    declare_export_options(syntax, options_);
    syntax.flag("--salvage", "Write what is intact, list what is lost, and fail if any is",
                salvage_);
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    const std::string& checkpoint = operands[0];
    const std::string& destination = operands[1];
    report.field("path", checkpoint);
    report.field("destination", destination);
    options_.io = io;
    SalvageResult outcome;
    if (salvage_) {
      outcome = salvage(from_utf8(checkpoint), from_utf8(destination), options_);
      report_losses(outcome, report);
    } else {
      outcome.written = export_files(from_utf8(checkpoint), from_utf8(destination), options_);
    }
    const ExportResult& result = outcome.written;
    add_export_fields(result, report);
    if (!outcome.faults.empty()) return report.line(salvage_text(outcome, checkpoint, destination));
    report.line(text("loaded {} to {}: {}, {}, {}, {}", checkpoint, destination,
                     counted(result.tensor_count, "tensor"), counted(result.file_count, "file"),
                     human_size(result.size_bytes), report.timing(result.size_bytes)));
  }

private:
  ExportOptions options_;
  bool salvage_ = false;
};

} // namespace

std::unique_ptr<Command> load_command() { return std::make_unique<Load>(); }

} // namespace dscheckpoint::cli
