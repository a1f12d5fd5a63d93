#include "app/command.hpp"
#include "base/failure.hpp"
#include "dscheckpoint/manager.hpp"

namespace dscheckpoint::cli {
namespace {

constexpr const char* prune_details = R"(
Saves the older steps of a run again without some of their values or files, each step
atomically. A pruned step can be loaded and converted, but training cannot resume from it.

Examples:
  dscheckpoint prune runs/gpt2 --drop optimizer --keep-whole 2 --dry-run
  dscheckpoint prune out/ --drop optimizer.pt
)";

class Prune final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("RUN", 1, 1);
    syntax.details = prune_details;
    syntax.value("--drop", "GLOB", "The values or files to drop; may be repeated",
                 [this](const std::string& glob) { drop_.push_back(glob); });
    syntax.count("--keep-whole", "Leave the latest N steps as they are; 2 by default", keep_whole_);
    syntax.flag("--dry-run", "Only list what would be dropped", dry_run_);
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    report.field("path", operands.front());
    if (drop_.empty()) refuse("prune needs --drop GLOB");
    const PruneResult result =
        prune_run(from_utf8(operands.front()), {drop_, keep_whole_}, dry_run_, io);
    report.add_statistics(result.statistics);
    report.add_faults(result.faults);
    json::Writer steps;
    steps.begin_array();
    std::uint64_t total_bytes = 0;
    for (const PrunedStep& step : result.steps) {
      report.line(text("{}  {}", to_utf8(step.path), human_size(step.dropped_bytes)));
      steps.begin_object().key("step").whole(step.step).key("path").string(to_utf8(step.path));
      steps.key("dropped_bytes").whole(step.dropped_bytes).end_object();
      total_bytes += step.dropped_bytes;
    }
    report.field("steps", std::move(steps.end_array()));
    report.line(text("{} {} from {}", dry_run_ ? "would drop" : "dropped", human_size(total_bytes),
                     counted(result.steps.size(), "step")));
  }

private:
  std::vector<std::string> drop_;
  unsigned keep_whole_ = static_cast<unsigned>(Pruning().keep_whole);
  bool dry_run_ = false;
};

} // namespace

std::unique_ptr<Command> prune_command() { return std::make_unique<Prune>(); }

} // namespace dscheckpoint::cli
