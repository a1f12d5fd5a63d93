// Running a helper program for what it prints.
#pragma once

#include <functional>
#include <optional>
#include <string>

namespace dscheckpoint::aio {

inline constexpr std::size_t most_output_bytes = 64 << 10; // about this much is kept

// Returns what a shell command prints, or nothing if the command cannot be started or fails.
// `may_go_on` is called many times a second. The command is killed if that returns false or throws.
std::optional<std::string> output_of(const std::string& command,
                                     const std::function<bool()>& may_go_on);

} // namespace dscheckpoint::aio
