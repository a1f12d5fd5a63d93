// Puts a test's function in the place of a Win32 call, below the backend as it is shipped.
#pragma once

#include "aio/os/windows/win32.hpp"

#include <cstdlib>
#include <functional>

// The test program's import table, through which it makes each of these calls.
extern "C" {
extern decltype(&CreateFileW) __imp_CreateFileW;
extern decltype(&CreateIoCompletionPort) __imp_CreateIoCompletionPort;
extern decltype(&FlushFileBuffers) __imp_FlushFileBuffers;
extern decltype(&GetFileInformationByHandleEx) __imp_GetFileInformationByHandleEx;
extern decltype(&GetQueuedCompletionStatusEx) __imp_GetQueuedCompletionStatusEx;
extern decltype(&ReadFile) __imp_ReadFile;
extern decltype(&SetFileInformationByHandle) __imp_SetFileInformationByHandle;
extern decltype(&WriteFile) __imp_WriteFile;
}

namespace dscheckpoint::testing {

// One at a time for each signature. The replacement may be called from any thread.
template <class Result, class... Arguments> class Detour {
public:
  using Function = Result (*)(Arguments...);
  using Replacement = std::function<Result(Function real, Arguments...)>;

  template <class Callable>
  Detour(Result (*&entry)(Arguments...), Callable replacement) : entry_(entry) {
    real_ = entry;
    replacement_ = std::move(replacement);
    install([](Arguments... arguments) { return replacement_(real_, arguments...); });
  }
  Detour(const Detour&) = delete;
  Detour& operator=(const Detour&) = delete;
  ~Detour() { install(real_); }

private:
  void install(Function function) {
    DWORD protection = 0;
    if (!VirtualProtect(&entry_, sizeof entry_, PAGE_READWRITE, &protection)) std::abort();
    entry_ = function;
    if (!VirtualProtect(&entry_, sizeof entry_, protection, &protection)) std::abort();
  }

  Function& entry_;
  static inline Function real_ = nullptr;
  static inline Replacement replacement_;
};

inline BOOL failing_with(DWORD code) {
  SetLastError(code);
  return FALSE;
}

} // namespace dscheckpoint::testing
