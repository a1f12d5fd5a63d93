// The only file that includes CLI11, which is slow to compile.
#include "app/parser.hpp"

#include "base/failure.hpp"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include <algorithm>

namespace dscheckpoint::cli {
namespace {

// "--block-size,--block_size": DeepSpeed's users know the second spelling.
std::string both_spellings(const std::string& name) {
  std::string other = name;
  std::replace(other.begin() + 2, other.end(), '-', '_');
  return other == name ? name : name + "," + other;
}

void declare(CLI::App& app, const Syntax& syntax, bool for_help) {
  app.allow_windows_style_options(false); // "/data" is a path
  app.set_help_flag("-h,--help", "Show this help");
  for (const Option& option : syntax.options) {
    const std::string names = for_help ? option.name : both_spellings(option.name);
    CLI::Option* added = app.add_option(names, CLI::callback_t(), option.help);
    added->group(option.heading)->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
    if (option.value_name.empty()) {
      added->expected(0)->disable_flag_override();
    } else {
      added->option_text(option.value_name);
    }
  }
}

// Operands are what CLI11 leaves over: as a positional, it would split a path like "[a,b]".
std::vector<std::string> operands_among(const Syntax& syntax,
                                        const std::vector<std::string>& leftovers) {
  std::vector<std::string> operands;
  bool options_ended = false;
  for (const std::string& argument : leftovers) {
    if (options_ended || !argument.starts_with('-')) {
      operands.push_back(argument);
    } else if (argument == "--") {
      options_ended = true;
    } else {
      std::vector<std::string_view> names{"--help"};
      for (const Option& option : syntax.options) names.emplace_back(option.name);
      refuse("there is no option {}{}", quote(argument),
             suggestion(argument.substr(0, argument.find('=')), names));
    }
  }
  return operands;
}

} // namespace

std::optional<std::vector<std::string>> parse(const Syntax& syntax,
                                              const std::vector<std::string>& arguments) {
  CLI::App app;
  declare(app, syntax, false);
  app.allow_extras();
  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::CallForHelp&) {
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    refuse("{}", error.what());
  }

  std::vector<std::string> operands = operands_among(syntax, app.remaining());
  for (const Option& option : syntax.options) {
    for (const std::string& value : app.get_option(option.name)->results()) {
      amending([&] { option.take(value); },
               [&](Fault& fault) { fault.cause = option.name + ": " + fault.cause; });
    }
  }
  if (operands.size() < syntax.fewest_operands || operands.size() > syntax.most_operands) {
    refuse("expected {}, but got {}", syntax.operands.empty() ? "no arguments" : syntax.operands,
           counted(operands.size(), "argument"));
  }
  return operands;
}

std::string describe_options(const Syntax& syntax) {
  CLI::App app;
  declare(app, syntax, true);
  CLI::Formatter formatter;
  formatter.column_width(26);
  std::string table = formatter.make_groups(&app, CLI::AppFormatMode::Normal);
  // Some versions of CLI11 leave two empty lines between groups.
  for (std::size_t at = 0; (at = table.find("\n\n\n", at)) != std::string::npos;)
    table.erase(at, 1);
  return table;
}

} // namespace dscheckpoint::cli
