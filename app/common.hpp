// What belongs to the program, and to no one command.
#pragma once

#include "app/command.hpp"

namespace dscheckpoint::cli {

std::string overview(); // the help
void declare_common(Syntax& syntax, IoOptions& io, Report& report);

// To describe them: the options' `take` must not be called.
Syntax syntax_of(const CommandEntry& entry);
Syntax common_syntax();

} // namespace dscheckpoint::cli
