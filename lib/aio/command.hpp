// Running a helper program for what it prints.
#pragma once

#include <optional>
#include <string>

namespace dscheckpoint::aio {

// The first 64 KiB that a shell command prints. None if it cannot be started, or fails.
std::optional<std::string> output_of(const std::string& command);

} // namespace dscheckpoint::aio
