// Picks the command, gives it the common options, and turns whatever happens into an exit code.
#include "app/command.hpp"
#include "app/console.hpp"
#include "app/parser.hpp"
#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"

#include <algorithm>

namespace dscheckpoint::cli {
namespace {

using Arguments = std::vector<std::string>;

constexpr std::string_view overview_footer = R"(
Examples:
  dscheckpoint save models/gpt2 gpt2.ckpt
  dscheckpoint verify gpt2.ckpt
  dscheckpoint load gpt2.ckpt restored/

Exit codes:
  0 done    1 damaged    2 wrong usage, or the destination exists
  3 no committed checkpoint there    4 the OS failed    128+N stopped by signal N

'dscheckpoint COMMAND --help' lists a command's options. --version prints the version.
)";

std::string overview() {
  std::string out = "Checksummed, atomic checkpoints at the speed of the disk.\n\n"
                    "Usage: dscheckpoint COMMAND [OPTIONS] ARGUMENTS\n\nCommands:\n";
  for (const CommandEntry& entry : all_commands()) {
    out += text("  {:<10}{}\n", entry.name, entry.summary);
  }
  return out + std::string(overview_footer);
}

void declare_common(Syntax& syntax, IoOptions& io, Report& report) {
  syntax.flag("--json", "Print one JSON object, on failure too", report.json);
  syntax.flag("--quiet", "Print no progress and no result; errors still show", report.quiet);
  syntax.heading = "I/O engine";
  syntax.value("--backend", "NAME", "auto (the default), uring, threads or iocp",
               [&io](const std::string& name) {
                 const std::optional<Backend> backend = parse_backend(name);
                 if (!backend) refuse("{} is not one of auto, uring, threads, iocp", quote(name));
                 io.backend = *backend;
               });
  syntax.value("--block-size", "SIZE", "Bytes in a block: 4K to 64M, in steps of 4K (1M)",
               [&io](const std::string& spelling) {
                 const std::uint64_t size_bytes = parse_size(spelling);
                 check_limit("the block size", size_bytes, limits::max_block_bytes);
                 io.block_size_bytes = static_cast<std::size_t>(size_bytes);
               });
  syntax.count("--queue-depth", "Transfers in flight (0 chooses)", io.queue_depth);
  syntax.count("--threads", "Worker threads (0 chooses)", io.threads);
  syntax.flag("--no-direct", "Go through the page cache", io.direct_io, false);
  syntax.flag("--lock-memory", "Keep the buffers out of swap", io.lock_memory);
  syntax.flag("--single-submit", "Submit each transfer by itself", io.batch_submit, false);
  syntax.flag("--lock-step", "Let a full queue empty before refilling it", io.overlap, false);
}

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
    if (!is_option && !may_be_value) refuse("there is no command {}", quote(*argument));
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
             const bool helps = fault.advice.find("ask to overwrite") != std::string::npos;
             if (helps) fault.advice += " (--overwrite)";
           });
}

void run(Arguments arguments, Report& report) {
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
