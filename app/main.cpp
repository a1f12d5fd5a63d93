// Picks the command, gives it the common options, and turns whatever happens into an exit code.
#include "app/common.hpp"
#include "app/console.hpp"
#include "app/parser.hpp"
#include "base/failure.hpp"
#include "base/secrets.hpp"

#include <algorithm>

namespace dscheckpoint::cli {
namespace {

using Arguments = std::vector<std::string>;

// Looks for a flag without parsing, so that it also counts on a command line that is wrong.
bool mentions(const Arguments& arguments, std::string_view flag) {
  const auto end = std::ranges::find(arguments, "--");
  return std::find(arguments.begin(), end, flag) != end;
}

// Removes the command's name from `arguments`. Options may come before it.
const CommandEntry* take_command(Arguments& arguments) {
  const std::span commands = all_commands();
  bool may_be_value = false;
  for (auto argument = arguments.begin(); argument != arguments.end(); ++argument) {
    const auto entry = std::ranges::find(commands, *argument, &CommandEntry::name);
    if (entry != commands.end()) {
      arguments.erase(argument);
      return &*entry;
    }
    const bool is_option = argument->starts_with('-');
    if (!is_option && !may_be_value) {
      std::vector<std::string_view> names;
      for (const CommandEntry& known : commands) names.push_back(known.name);
      refuse("there is no command {}{}", quote(*argument), suggestion(*argument, names));
    }
    may_be_value = is_option;
  }
  return nullptr;
}

// Runs `work`, which reads the command line, and points its complaints at the help.
template <class Work> decltype(auto) pointing_at_help(std::string_view program, Work&& work) {
  return amending(std::forward<Work>(work),
                  [&](Fault& fault) { fault.advice = text("See '{} --help'", program); });
}

void run_command(const CommandEntry& entry, const Arguments& arguments, Report& report) {
  report.field("command", entry.name);
  const std::unique_ptr<Command> command = entry.make();
  Syntax syntax;
  IoOptions io;
  command->declare(syntax);
  declare_common(syntax, io, report);

  const std::string program = text("dscheckpoint {}", entry.name);
  const auto operands = pointing_at_help(program, [&] { return parse(syntax, arguments); });
  if (!operands) {
    report.json = false;
    return report.print(text("{}.\n\nUsage: {} [OPTIONS] {}\n{}{}", entry.summary, program,
                             syntax.operands, describe_options(syntax), syntax.details));
  }
  io.on_progress = [&report](const Progress& progress) { report.progress(progress); };
  io.cancellation = std::make_shared<CancellationToken>(stop_if_signalled);
  // The library's advice serves every caller, so it cannot name our flag.
  amending([&] { command->run(*operands, io, report); },
           [](Fault& fault) {
             if (fault.advice.find("ask to overwrite") != std::string::npos)
               fault.advice += " (--overwrite)";
             for (const auto& [words, flag] :
                  {std::pair("skip unknown classes", " (--skip-unknown)"),
                   std::pair("by force", " (--force)")}) {
               const std::size_t at = fault.advice.find(words);
               if (at != std::string::npos)
                 fault.advice.insert(at + std::string_view(words).size(), flag);
             }
           });
}

// No command takes credentials from a URL, so they are dropped before anything can print or store
// them. The masked URL is refused wherever the original would be.
void drop_secrets(Arguments& arguments, Report& report) {
  for (std::string& argument : arguments) {
    std::string masked = hide_secrets(argument);
    if (masked == argument) continue;
    argument = std::move(masked);
    report.warn(text("the credentials in {} were masked", quote(argument)));
  }
}

void run(Arguments arguments, Report& report) {
  drop_secrets(arguments, report);
  report.json = mentions(arguments, "--json");
  if (mentions(arguments, "--version")) {
    report.field("version", version());
    return report.line(text("dscheckpoint {}", version()));
  }
  if (!arguments.empty() && arguments.front() == "help") arguments.front() = "-h";
  const CommandEntry* entry = pointing_at_help("dscheckpoint", [&] {
    const CommandEntry* found = take_command(arguments);
    if (found != nullptr || mentions(arguments, "--help") || mentions(arguments, "-h"))
      return found;
    std::string names;
    for (const CommandEntry& known : all_commands()) {
      names += text("{}{}", names.empty() ? "" : ", ", known.name);
    }
    refuse("a command is needed: {}", names);
  });
  if (entry != nullptr) return run_command(*entry, arguments, report);
  report.json = false;
  report.print(overview());
}

} // namespace
} // namespace dscheckpoint::cli

int dscheckpoint::aio::console::run_program(const std::function<cli::Arguments()>& arguments) {
  cli::Report report;
  try {
    prepare_process();
    cli::run(arguments(), report);
  } catch (const Error& error) {
    report.stopped_by(error);
  } catch (const std::bad_alloc&) {
    report.stopped_by(
        Error(Fault{.kind = ErrorKind::io,
                    .cause = "out of memory",
                    .advice = "Use a smaller block size, queue depth or thread count"}));
  } catch (const std::exception& error) {
    report.stopped_by(Error(ErrorKind::io, error.what()));
  }
  return report.finish();
}
