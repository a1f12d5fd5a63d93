// The run-time choice between portable code and its twins in the *_neon.cpp, *_avx2.cpp and
// *_avx512.cpp files. All twins of a function give the same bytes.
#pragma once

#include <span>

namespace dscheckpoint::format {

// `avx512` includes the byte permutes (VBMI and VBMI2) and GFNI, so it starts with Ice Lake and
// Zen 4. Older processors, which lower their clock for 512-bit instructions, use `avx2`.
enum class InstructionSet { portable, neon, avx2, avx512 };

// The sets that both the processor and the operating system support, from slowest to fastest.
std::span<const InstructionSet> instruction_sets();
InstructionSet fastest_instruction_set();

bool has_avx2();

} // namespace dscheckpoint::format
