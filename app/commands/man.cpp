#include "app/common.hpp"
#include "base/text.hpp"

namespace dscheckpoint::cli {
namespace {

std::string roff_text(std::string_view plain) {
  std::string out = "\\&"; // so that no line is taken for a request
  for (const char letter : plain) {
    switch (letter) {
    case '\\': out += "\\e"; break;
    case '-': out += "\\-"; break;
    case '\'': out += "\\(aq"; break;
    case '\n': out += "\n\\&"; break;
    default: out += letter;
    }
  }
  return out + "\n";
}

std::string roff_lines(std::string_view lines) {
  return lines.empty()
             ? ""
             : ".PP\n.nf\n" + roff_text(lines.substr(lines.starts_with('\n') ? 1 : 0)) + ".fi\n";
}

std::string roff_options(const Syntax& syntax) {
  std::string out;
  for (const Option& option : syntax.options) {
    out += ".TP\n.B " + roff_text(option.name + " " + option.value_name) + roff_text(option.help);
  }
  return out;
}

class ManualPage final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.details = "\nExamples:\n  dscheckpoint man | man -l -\n";
  }

  void run(const std::vector<std::string>& /*operands*/, const IoOptions& /*io*/,
           Report& report) override {
    std::string page =
        text(".TH DSCHECKPOINT 1 \"\" \"dscheckpoint {}\"\n.SH NAME\n"
             "dscheckpoint \\- save, load and audit tensor checkpoints\n.SH DESCRIPTION\n",
             version());
    page += roff_lines(overview()) + ".SH COMMANDS\n";
    for (const CommandEntry& entry : all_commands()) {
      const Syntax syntax = syntax_of(entry);
      page += ".SS " + roff_text(text("{} {}", entry.name, syntax.operands)) +
              roff_text(text("{}.", entry.summary));
      page += roff_options(syntax) + roff_lines(syntax.details);
    }
    report.json = false;
    report.print(page + ".SH OPTIONS OF EVERY COMMAND\n" + roff_options(common_syntax()));
  }
};

} // namespace

std::unique_ptr<Command> man_command() { return std::make_unique<ManualPage>(); }

} // namespace dscheckpoint::cli
