#include "diagnostics/doctor.hpp"

#include "app/command.hpp"
#include "base/text.hpp"

namespace dscheckpoint::cli {
namespace {

constexpr const char* doctor_details = R"(
Tries each thing that a save in DIR needs, and leaves nothing behind. A fallback means that
saves work without it. Exits 4 if a save would fail.

Examples:
  dscheckpoint doctor .
  dscheckpoint doctor /mnt/checkpoints --need 400G
)";

class Doctor final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("DIR", 1, 1);
    syntax.details = doctor_details;
    syntax.size("--need", "Fail unless this much space is free", needed_bytes_);
  }

  void run(const std::vector<std::string>& operands, const IoOptions& io, Report& report) override {
    json::Writer out;
    out.begin_array();
    std::vector<Fault> faults;
    for (const auto& finding :
         diagnostics::examine(from_utf8(operands.front()), needed_bytes_, io)) {
      const std::string_view verdict = to_string(finding.verdict);
      report.line(text("{:<15}{:<10}{}", finding.check, verdict, finding.detail));
      out.begin_object().key("check").string(finding.check).key("status").string(verdict);
      out.key("detail").string(finding.detail).end_object();
      if (finding.fault) faults.push_back(*finding.fault);
    }
    out.end_array();
    report.field("checks", std::move(out));
    report.add_faults(faults);
  }

private:
  std::uint64_t needed_bytes_ = 0;
};

} // namespace

std::unique_ptr<Command> doctor_command() { return std::make_unique<Doctor>(); }

} // namespace dscheckpoint::cli
