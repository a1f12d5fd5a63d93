#include "app/common.hpp"
#include "base/failure.hpp"

namespace dscheckpoint::cli {
namespace {

constexpr const char* completion_details = R"(
Examples:
  dscheckpoint completion fish > ~/.config/fish/completions/dscheckpoint.fish
  source <(dscheckpoint completion bash)    # in ~/.bashrc; the same for zsh, after compinit
)";

// Where no word is offered, the shell offers paths.
constexpr std::string_view bash_function = R"(_dscheckpoint() {{
  local typed=${{COMP_WORDS[COMP_CWORD]}} choices=
  if ((COMP_CWORD == 1)); then
    choices='{}'
  elif [[ $typed == -* ]]; then
    case ${{COMP_WORDS[1]}} in
{}    esac
  fi
  COMPREPLY=($(compgen -W "$choices" -- "$typed"))
}}
complete -o default -F _dscheckpoint dscheckpoint
)";

std::vector<Option> all_options_of(const CommandEntry& entry) {
  std::vector<Option> options = syntax_of(entry).options;
  for (Option& option : common_syntax().options) options.push_back(std::move(option));
  options.push_back({"--help", "", "Show the help"});
  return options;
}

std::string for_bash() {
  std::string names = "--help --version";
  std::string cases;
  for (const CommandEntry& entry : all_commands()) {
    names += text(" {}", entry.name);
    cases += text("      {}) choices='", entry.name);
    for (const Option& option : all_options_of(entry)) cases += option.name + " ";
    cases += "' ;;\n";
  }
  return text(bash_function, names, cases);
}

std::string for_fish() {
  std::string out;
  for (const CommandEntry& entry : all_commands()) {
    out += text("complete -c dscheckpoint -f -n __fish_use_subcommand -a {} -d \"{}\"\n",
                entry.name, entry.summary);
    for (const Option& option : all_options_of(entry)) {
      out += text(
          "complete -c dscheckpoint -n '__fish_seen_subcommand_from {}' -l {}{} -d \"{}\"\n",
          entry.name, option.name.substr(2), option.value_name.empty() ? "" : " -r", option.help);
    }
  }
  return out;
}

class Completion final : public Command {
public:
  void declare(Syntax& syntax) override {
    syntax.operand_list("SHELL", 1, 1);
    syntax.details = completion_details;
  }

  void run(const std::vector<std::string>& operands, const IoOptions& /*io*/,
           Report& report) override {
    const std::string& shell = operands[0];
    if (shell != "bash" && shell != "zsh" && shell != "fish")
      refuse("{} is not one of bash, zsh, fish", quote(shell));
    report.json = false;
    if (shell == "zsh") report.print("autoload -U +X bashcompinit && bashcompinit\n");
    report.print(shell == "fish" ? for_fish() : for_bash());
  }
};

} // namespace

std::unique_ptr<Command> completion_command() { return std::make_unique<Completion>(); }

} // namespace dscheckpoint::cli
