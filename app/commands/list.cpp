#include "app/command.hpp"
#include "app/json_fields.hpp"
#include "base/text.hpp"
#include "dscheckpoint/manager.hpp"

namespace dscheckpoint::cli {
namespace {

constexpr const char* list_details = R"(
Lists the steps of a Manager's, a Trainer's or Accelerate's folder, the latest save last.
It reads manifests and the sizes of shards; only 'verify' reads the data.

Examples:
  dscheckpoint list runs/gpt2
  dscheckpoint list runs/gpt2 --json
)";

std::string remarks(const StepInfo& info) {
  if (info.fault) return info.fault->describe();
  if (info.status != StepStatus::complete) return {};
  if (info.plain) return "written by the framework, without checksums";
  return text("{:>10}  {}{}{}{}", human_size(info.stored_bytes), info.created,
              info.metric ? text("  metric {}", *info.metric) : "",
              info.pruned.empty() ? "" : "  pruned", info.owned ? "" : "  not saved by this run");
}

class List final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("RUN", 1, 1);
    syntax.details = list_details;
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    const std::vector<StepInfo> steps = list_run(from_utf8(operands.front()), io);
    json::Writer out;
    out.begin_array();
    for (const StepInfo& info : steps) {
      const bool running = info.status == StepStatus::in_progress;
      report.line(text("{}  {:<11}  {}{}", info.name,
                       running ? "in progress" : to_string(info.status), remarks(info),
                       info.superseded ? "  superseded" : ""));
      out.begin_object().key("step").whole(info.step).key("path").string(to_utf8(info.path));
      out.key("status").string(to_string(info.status)).key("owned").boolean(info.owned);
      out.key("superseded").boolean(info.superseded).key("pruned").strings(info.pruned);
      out.key("created").string(info.created).key("stored_bytes").whole(info.stored_bytes);
      info.metric ? out.key("metric").real(*info.metric) : out.key("metric").null();
      info.fault ? write_json(out.key("fault"), *info.fault) : void(out.key("fault").null());
      out.end_object();
      if (info.status == StepStatus::unreadable) report.add_faults({&info.fault.value(), 1});
    }
    if (steps.empty()) report.line(text("{} holds no steps", operands.front()));
    out.end_array();
    report.field("steps", std::move(out));
  }
};

} // namespace

std::unique_ptr<Command> list_command() { return std::make_unique<List>(); }

} // namespace dscheckpoint::cli
