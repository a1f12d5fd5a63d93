// What a command-line program needs from the OS. The library itself never calls these.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace dscheckpoint::aio::console {

enum class Output { results, messages }; // stdout, stderr

// The program defines this, and the OS's own entry point calls it. `arguments` gives those after
// the program's name as UTF-8, and may throw.
int run_program(const std::function<std::vector<std::string>()>& arguments);

// The paths that an argument stands for, where the shell leaves wildcards to the program.
std::vector<std::string> expand_wildcards(const std::string& argument);

// Turns Ctrl-C and its like into stop_signal(), and the signals of a closed pipe and a file-size
// limit into failed writes. Keeps a closed standard stream from being reused for a data file.
void prepare_process();
int stop_signal(); // the signal that asked the process to stop, or 0

int write(Output output, std::string_view value); // an OS code, or 0 once all of it is written
bool is_broken_pipe(int code);            // whether write() failed because the reader has left
unsigned terminal_columns(Output output); // 0 if it is not a terminal
bool enable_colour(Output output);        // false if it is no terminal that shows colour

} // namespace dscheckpoint::aio::console
