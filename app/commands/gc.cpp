#include "app/command.hpp"
#include "base/text.hpp"
#include "dscheckpoint/manager.hpp"

#include <algorithm>

namespace dscheckpoint::cli {
namespace {

constexpr const char* gc_details = R"(
Removes what killed saves and interrupted deletions have left in a run's folder. It never
removes a running save, and removes no checkpoint unless you give --superseded: that deletes
the steps that the latest one does not descend from, as 'list' shows them.

Examples:
  dscheckpoint gc runs/gpt2 --dry-run
  dscheckpoint gc runs/gpt2 --superseded
)";

class Gc final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("RUN", 1, 1);
    syntax.details = gc_details;
    syntax.flag("--dry-run", "Only list what would be removed", dry_run_);
    syntax.flag("--superseded", "Delete the superseded steps too", superseded_);
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    Garbage garbage = collect_garbage(from_utf8(operands.front()), dry_run_, io);
    std::string removed = counted(garbage.files.size(), "file");
    if (superseded_) {
      const Garbage steps = remove_superseded(from_utf8(operands.front()), dry_run_, io);
      removed += " and " + counted(steps.files.size(), "superseded step");
      std::ranges::copy(steps.files, std::back_inserter(garbage.files));
      std::ranges::copy(steps.statistics.warnings, std::back_inserter(garbage.statistics.warnings));
      garbage.size_bytes += steps.size_bytes;
    }
    json::Writer files;
    files.begin_array();
    for (const std::filesystem::path& path : garbage.files) {
      files.string(to_utf8(path));
      report.line(to_utf8(path));
    }
    files.end_array();
    report.field("files", std::move(files));
    report.field("size_bytes", garbage.size_bytes);
    report.line(text("{} {}, {}", dry_run_ ? "would remove" : "removed", removed,
                     human_size(garbage.size_bytes)));
    // Elsewhere a file left behind is a warning. Here removing it was the whole task.
    std::vector<Fault> faults;
    for (const std::string& warning : garbage.statistics.warnings) {
      faults.push_back({.kind = ErrorKind::io, .cause = warning});
    }
    report.add_faults(faults);
  }

private:
  bool dry_run_ = false;
  bool superseded_ = false;
};

} // namespace

std::unique_ptr<Command> gc_command() { return std::make_unique<Gc>(); }

} // namespace dscheckpoint::cli
