#include "app/command.hpp"
#include "base/text.hpp"
#include "dscheckpoint/files.hpp"

namespace dscheckpoint::cli {
namespace {

constexpr const char* load_details = R"(
A DEST that ends in .safetensors becomes one file with the tensors.
Any other DEST is a folder, and gets the saved files back byte for byte.

Examples:
  dscheckpoint load gpt2.ckpt restored/
  dscheckpoint load llama.ckpt merged.safetensors
  dscheckpoint load gpt2.ckpt first.safetensors --only 'h.0.*' --strip-prefix h.0.
  dscheckpoint load llama.ckpt resharded/model.safetensors --max-file-size 5GB
)";

class Load final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("CKPT DEST", 2, 2);
    syntax.details = load_details;
    syntax.value("--only", "GLOB", "Only these tensors or files; may be repeated",
                 [this](const std::string& glob) { options_.only.push_back(glob); });
    syntax.flag("--overwrite", "Replace files at DEST; others there are kept", options_.overwrite);
    syntax.value("--strip-prefix", "TEXT", "Remove TEXT from the start of tensor names",
                 [this](const std::string& prefix) { options_.strip_prefix = prefix; });
    syntax.size("--max-file-size", "Split the tensors over files, with an index",
                options_.max_file_size_bytes);
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    const std::string& checkpoint = operands[0];
    const std::string& destination = operands[1];
    report.field("path", checkpoint);
    report.field("destination", destination);
    options_.io = io;
    const ExportResult result =
        export_files(from_utf8(checkpoint), from_utf8(destination), options_);
    report.add_statistics(result.statistics);
    report.field("tensor_count", result.tensor_count);
    report.field("file_count", result.file_count);
    report.field("size_bytes", result.size_bytes);
    report.line(text("loaded {} to {}: {}, {}, {}, {}", checkpoint, destination,
                     counted(result.tensor_count, "tensor"), counted(result.file_count, "file"),
                     human_size(result.size_bytes), report.timing(result.size_bytes)));
  }

private:
  ExportOptions options_;
};

} // namespace

std::unique_ptr<Command> load_command() { return std::make_unique<Load>(); }

} // namespace dscheckpoint::cli
