#include "app/command.hpp"

#include "app/console.hpp"
#include "base/failure.hpp"

namespace dscheckpoint::cli {

std::span<const CommandEntry> all_commands() {
  static const std::vector<CommandEntry> commands{
      {"save", "Save model files or folders as a checkpoint", save_command},
      {"load", "Write a checkpoint back to a folder or to one file of tensors", load_command},
      {"verify", "Check every byte of checkpoints, ours or other programs'", verify_command},
      {"copy", "Copy a checkpoint or a run between folders and buckets, checking it", copy_command},
      {"convert", "Write any checkpoint in another format or dtype, or for Hugging Face",
       convert_command},
      {"average", "Average checkpoints, or the last steps of a run", average_command},
      {"seal", "Give any folder or file checksums, and leave it as it is", seal_command},
      {"repair", "Rebuild a damaged checkpoint from its parity or another copy", repair_command},
      {"inspect", "Show a checkpoint's tensors, values and files", inspect_command},
      {"diff", "Compare the tensors of two checkpoints", diff_command},
      {"list", "List the steps of a training run", list_command},
      {"latest", "Print the checkpoint that a training run would resume from", latest_command},
      {"gc", "Remove what killed saves have left in a training run", gc_command},
      {"prune", "Drop values, such as the optimizer's state, from a run's older steps",
       prune_command},
      {"bench", "Measure the I/O engine in a folder, or find its best settings", bench_command},
      {"doctor", "Try what a save in a folder needs", doctor_command},
      {"completion", "Print the completions for bash, zsh or fish", completion_command},
      {"man", "Print the manual page", man_command},
  };
  return commands;
}

std::vector<std::filesystem::path> expand_paths(std::span<const std::string> operands) {
  std::vector<std::filesystem::path> paths;
  for (const std::string& operand : operands) {
    for (const std::string& match : aio::console::expand_wildcards(operand)) {
      paths.push_back(from_utf8(match));
    }
  }
  return paths;
}

void stop_if_signalled() {
  const int number = aio::console::stop_signal();
  if (number != 0) fail(ErrorKind::interrupted, text("interrupted by signal {}", number));
}

} // namespace dscheckpoint::cli
