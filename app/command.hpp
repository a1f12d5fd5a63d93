// A command is one file under commands/ and one row of the table in command.cpp.
#pragma once

#include "app/report.hpp"
#include "app/syntax.hpp"
#include "dscheckpoint/options.hpp"

#include <filesystem>
#include <memory>
#include <span>

namespace dscheckpoint::cli {

class Command {
public:
  virtual ~Command() = default;
  // Names the operands and the command's own options, which it binds to its members.
  virtual void declare(Syntax& syntax) = 0;
  // `io` holds the common options. It draws the progress bar, and lets signals cancel the work.
  // A command fails by throwing, or through Report::add_faults where it can go on.
  virtual void run(const std::vector<std::string>& operands, const IoOptions& io,
                   Report& report) = 0;
};

struct CommandEntry {
  std::string_view name;
  std::string_view summary;
  std::unique_ptr<Command> (*make)();
};

std::span<const CommandEntry> all_commands();

std::unique_ptr<Command> save_command();
std::unique_ptr<Command> load_command();
std::unique_ptr<Command> verify_command();
std::unique_ptr<Command> copy_command();
std::unique_ptr<Command> convert_command();
std::unique_ptr<Command> average_command();
std::unique_ptr<Command> seal_command();
std::unique_ptr<Command> repair_command();
std::unique_ptr<Command> inspect_command();
std::unique_ptr<Command> diff_command();
std::unique_ptr<Command> list_command();
std::unique_ptr<Command> latest_command();
std::unique_ptr<Command> gc_command();
std::unique_ptr<Command> prune_command();
std::unique_ptr<Command> bench_command();
std::unique_ptr<Command> doctor_command();
std::unique_ptr<Command> completion_command();
std::unique_ptr<Command> man_command();

// The operands as paths, with wildcards expanded where the shell leaves that to the program.
std::vector<std::filesystem::path> expand_paths(std::span<const std::string> operands);

// Throws ErrorKind::interrupted once Ctrl-C or its like has arrived.
void stop_if_signalled();

} // namespace dscheckpoint::cli
