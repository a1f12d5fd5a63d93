#include "dscheckpoint/repair.hpp"

#include "app/command.hpp"
#include "base/text.hpp"

namespace dscheckpoint::cli {
namespace {

constexpr const char* repair_details = R"(
Gives each damaged file its original bytes back, from the parity of --parity and
from other copies, which may be damaged elsewhere. A file is replaced only after its new
bytes have matched the recorded checksums, so stopping a repair makes nothing worse.
CKPT may also be a sealed folder or file; its copies need no seal.

A sealed file that has grown, or a text file that is still valid text, counts as edited. It is
reported and left, and the exit code is 1. A sealed file that is replaced is kept aside.

Examples:
  dscheckpoint repair gpt2.ckpt
  dscheckpoint repair gpt2.ckpt --from backup/gpt2.ckpt
)";

class RepairCommand final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("CKPT", 1, 1);
    syntax.details = repair_details;
    syntax.value("--from", "COPY", "Take sound blocks from this copy; may be repeated",
                 [this](const std::string& path) { options_.copies.push_back(from_utf8(path)); });
    syntax.flag("--force", "Also replace the sealed files that look edited", options_.force);
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    const std::string& checkpoint = operands.front();
    report.field("path", checkpoint);
    options_.io = io;
    const RepairReport result = repair(from_utf8(checkpoint), options_);
    report.add_statistics(result.statistics);
    report.add_faults(result.faults);
    json::Writer names;
    names.strings(result.repaired);
    report.field("repaired", std::move(names));
    json::Writer edited;
    edited.strings(result.edited);
    report.field("edited", std::move(edited));
    json::Writer kept;
    kept.begin_object();
    for (const KeptFile& file : result.kept) {
      kept.key(file.file).string(to_utf8(file.path));
      report.line(text("{}: the former {} is kept as {}", checkpoint, quote(file.file),
                       to_utf8(file.path)));
    }
    kept.end_object();
    report.field("kept", std::move(kept));
    report.field("bytes_from_parity", result.bytes_from_parity);
    report.field("bytes_from_copies", result.bytes_from_copies);
    if (result.ok() && result.repaired.empty()) {
      return report.line(text("{}: ok, nothing to repair", checkpoint));
    }
    const bool only_edits = result.faults.size() == result.edited.size();
    const std::string left = text("{} left", counted(result.edited.size(), "EDITED file"));
    report.line(text("{}: {}, {} replaced, {} from parity, {} from copies", checkpoint,
                     result.ok()  ? "repaired"
                     : only_edits ? left
                                  : "STILL DAMAGED",
                     counted(result.repaired.size(), "file"), human_size(result.bytes_from_parity),
                     human_size(result.bytes_from_copies)));
  }

private:
  RepairOptions options_;
};

} // namespace

std::unique_ptr<Command> repair_command() { return std::make_unique<RepairCommand>(); }

} // namespace dscheckpoint::cli
