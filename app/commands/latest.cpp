#include "app/command.hpp"
#include "base/text.hpp"
#include "dscheckpoint/audit.hpp"
#include "dscheckpoint/manager.hpp"

#include <algorithm>

namespace dscheckpoint::cli {
namespace {

constexpr const char* latest_details = R"help(
Prints the path of the checkpoint that the run would resume from, and warns of each later one
that it passes over. Exits 3 if none was ever committed, and 1 if all are damaged.

Examples:
  dscheckpoint latest runs/gpt2
  dscheckpoint load "$(dscheckpoint latest runs/gpt2 --verify)" weights.safetensors
)help";

class Latest final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("RUN", 1, 1);
    syntax.details = latest_details;
    syntax.flag("--verify", "Read the data too, and pass over a damaged checkpoint", verify_);
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    const auto check = [&](const StepInfo& info) {
      if (!verify_) return;
      VerifyReport result;
      if (info.plain) {
        verify_paths({info.path}, {.io = io}, [&](const Verdict& verdict) {
          std::ranges::copy(verdict.report.faults, std::back_inserter(result.faults));
        });
      } else {
        result = verify(info.path, io);
      }
      report.add_statistics(result.statistics);
      if (result.ok()) return;
      const ErrorKind gravest = gravest_kind(result.faults);
      std::erase_if(result.faults, [&](const Fault& fault) { return fault.kind != gravest; });
      throw Error(std::move(result.faults));
    };
    const auto warn = [&](const std::string& message) {
      report.add_statistics({.warnings = {message}});
    };
    const std::optional<StepInfo> found = find_latest(from_utf8(operands.front()), check, warn, io);
    if (!found) {
      throw Error(Fault{.kind = ErrorKind::incomplete,
                        .cause = "the run has no committed checkpoint",
                        .path = operands.front(),
                        .advice = "Check the path, or wait for its first save"});
    }
    report.field("step", found->step);
    report.field("path", to_utf8(found->path));
    report.line(to_utf8(found->path));
  }

private:
  bool verify_ = false;
};

} // namespace

std::unique_ptr<Command> latest_command() { return std::make_unique<Latest>(); }

} // namespace dscheckpoint::cli
