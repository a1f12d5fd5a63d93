// Reads a command line against a Syntax.
#pragma once

#include "app/syntax.hpp"

#include <optional>

namespace dscheckpoint::cli {

// Calls each option's `take` and returns the operands, or nothing if --help was asked for.
// A mistake is ErrorKind::usage.
std::optional<std::vector<std::string>> parse(const Syntax& syntax,
                                              const std::vector<std::string>& arguments);

// The options as a table, under their headings.
std::string describe_options(const Syntax& syntax);

} // namespace dscheckpoint::cli
