// Where the program starts on Windows. It is not part of the library.
#include "aio/os/windows/win32.hpp"
#include "app/console.hpp"
#include "base/failure.hpp"

#ifdef __MINGW32__
extern "C" {
int _dowildcard = 0; // a pattern may be for tensors, as after --only
}
#endif

extern "C" int wmain(int count, wchar_t** values) {
  using namespace dscheckpoint;
  return aio::console::run_program([&] {
    std::vector<std::string> arguments;
    for (int i = 1; i < count; ++i) {
      const std::string& argument = arguments.emplace_back(aio::win32::narrow(values[i]));
      if (aio::win32::widen(argument) != values[i]) {
        refuse("the argument {} is not valid Unicode", quote(argument));
      }
    }
    return arguments;
  });
}
