#include "app/command.hpp"
#include "base/text.hpp"
#include "dscheckpoint/audit.hpp"

namespace dscheckpoint::cli {
namespace {

constexpr const char* seal_details = R"(
Writes block checksums to PATH/.dscheckpoint-seal, or for a file to PATH.dscheckpoint-seal,
and changes nothing else. From then on verify and repair use them. Sealing again fails if
a file is changed, missing or new, unless you give --force. A checkpoint or another seal
inside PATH is left to its own checksums. If PATH is a checkpoint, --force saves it again
with its sealed files, such as config.json, as they are now.

Examples:
  dscheckpoint seal models/gpt2 --parity 2%
  dscheckpoint seal llama.gguf
)";

class SealCommand final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("PATH", 1, 1);
    syntax.details = seal_details;
    syntax.share("--parity", "Add this much parity for repair, such as 2%",
                 [this](double share) { options_.parity = share; });
    syntax.flag("--force", "Take the files as they are, though changed or damaged", options_.force);
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    report.field("path", operands[0]);
    options_.io = io;
    const SealResult result = seal(from_utf8(operands[0]), options_);
    report.add_statistics(result.statistics);
    report.field("renewed", json::Writer().boolean(result.renewed));
    report.field("file_count", result.file_count);
    report.field("tensor_count", result.tensor_count);
    report.field("content_bytes", result.content_bytes);
    report.field("seal_bytes", result.seal_bytes);
    report.line(text("{} {}: {}, {}, {} covered by {}, {}",
                     result.renewed ? "sealed" : "still matches its seal:", operands[0],
                     counted(result.file_count, "file"), counted(result.tensor_count, "tensor"),
                     human_size(result.content_bytes), human_size(result.seal_bytes),
                     report.timing(result.content_bytes)));
  }

private:
  SealOptions options_;
};

} // namespace

std::unique_ptr<Command> seal_command() { return std::make_unique<SealCommand>(); }

} // namespace dscheckpoint::cli
