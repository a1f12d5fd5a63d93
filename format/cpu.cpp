#include "format/cpu.hpp"

#if defined(_MSC_VER) && defined(_M_X64)
#include <intrin.h>
#endif

namespace dscheckpoint::format {

bool has_avx2() {
#if defined(_MSC_VER) && defined(_M_X64)
  static const bool present = [] {
    int registers[4];
    __cpuid(registers, 1);
    const bool os_saves_them = (registers[2] & (1 << 27)) != 0 && (_xgetbv(0) & 6) == 6;
    __cpuidex(registers, 7, 0);
    return os_saves_them && (registers[1] & (1 << 5)) != 0;
  }();
  return present;
#elif defined(__x86_64__)
  return __builtin_cpu_supports("avx2") != 0;
#else
  return false;
#endif
}

bool has_neon() {
#if defined(__aarch64__) && defined(__ARM_NEON)
  return true;
#else
  return false;
#endif
}

} // namespace dscheckpoint::format
