#pragma once

#include "format/cpu.hpp"
#include "support/catch.hpp"

#include <algorithm>

namespace dscheckpoint::testing {

// Runs the calling test with each instruction set of this processor, which has at most three.
inline format::InstructionSet each_instruction_set() {
  const std::span sets = format::instruction_sets();
  return sets[std::min<std::size_t>(GENERATE(0U, 1U, 2U), sets.size() - 1)];
}

} // namespace dscheckpoint::testing
