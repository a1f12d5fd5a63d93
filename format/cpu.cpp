#include "format/cpu.hpp"

#include <array>
#include <atomic>

#if defined(_MSC_VER) && defined(_M_X64)
#include <intrin.h>
#endif

namespace dscheckpoint::format {
namespace {

InstructionSet ask_processor() {
#if defined(_MSC_VER) && defined(_M_X64)
  int registers[4];
  __cpuid(registers, 1);
  const bool os_saves_them = (registers[2] & (1 << 27)) != 0 && (_xgetbv(0) & 6) == 6;
  __cpuidex(registers, 7, 0);
  return os_saves_them && (registers[1] & (1 << 5)) != 0 ? InstructionSet::avx2
                                                         : InstructionSet::portable;
#elif defined(__x86_64__)
  // The builtin reports AVX2 and AVX-512 only if the operating system saves their registers.
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2")) return InstructionSet::portable;
#ifdef DSCHECKPOINT_HAS_AVX512
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512vbmi") &&
                          __builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("gfni");
  if (has_avx512) return InstructionSet::avx512;
#endif
  return InstructionSet::avx2;
#elif defined(__aarch64__) && defined(__ARM_NEON)
  return InstructionSet::neon;
#else
  return InstructionSet::portable;
#endif
}

} // namespace

InstructionSet fastest_instruction_set() {
  // A static with a guard could be left locked in the child of a fork.
  static constinit std::atomic<int> known{-1};
  if (known < 0) known = static_cast<int>(ask_processor());
  return static_cast<InstructionSet>(known.load());
}

std::span<const InstructionSet> instruction_sets() {
  using enum InstructionSet;
  static constexpr std::array arm{portable, neon};
  static constexpr std::array x86{portable, avx2, avx512};
  switch (fastest_instruction_set()) {
  case neon: return arm;
  case avx512: return x86;
  case avx2: return std::span(x86).first(2);
  default: return std::span(x86).first(1);
  }
}

bool has_avx2() { return fastest_instruction_set() >= InstructionSet::avx2; }

} // namespace dscheckpoint::format
