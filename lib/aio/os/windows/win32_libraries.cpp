// Loads DLLs from the wheel and from the system. PATH and the working directory are never searched.
#include "aio/os/windows/win32.hpp"
#include "aio/system.hpp"

#include <vector>

namespace dscheckpoint::aio {
namespace {

// The folder of the program or the extension module that this code is linked into, or "".
Path module_folder() {
  static const wchar_t inside = 0;
  HMODULE module = nullptr;
  constexpr DWORD flags =
      GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
  if (::GetModuleHandleExW(flags, &inside, &module) == FALSE) return {};
  std::wstring name(32768, L'\0'); // the longest path that Windows has
  name.resize(::GetModuleFileNameW(module, name.data(), static_cast<DWORD>(name.size())));
  return Path(name).parent_path();
}

// A wheel's DLLs lie in the package, beside the extension module. pip puts the program elsewhere,
// and the way from there differs between an environment, --user and --target.
std::vector<Path> carried_library_folders() {
  const Path here = module_folder();
  if (here.empty()) return {};
  const Path above = here.parent_path();
  const std::string name = name_key(win32::narrow(here.filename().native()));
  if (name == "SCRIPTS") {
    return {here, above / "Lib" / "site-packages" / "dscheckpoint",
            above / "site-packages" / "dscheckpoint"};
  }
  // Any user may create C:\dscheckpoint, so a program in C:\bin must not load from there.
  if (name == "BIN" && above.has_relative_path()) return {here, above / "dscheckpoint"};
  return {here};
}

HMODULE load_library(const std::wstring& name) {
  for (const Path& folder : carried_library_folders()) {
    const Path path = folder / name;
    if (::GetFileAttributesW(path.c_str()) == INVALID_FILE_ATTRIBUTES) continue;
    return ::LoadLibraryExW(path.c_str(), nullptr,
                            LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_SYSTEM32);
  }
  return ::LoadLibraryExW(name.c_str(), nullptr, LOAD_LIBRARY_SEARCH_SYSTEM32);
}

} // namespace

void* find_in_library(const char* library, const char* name, std::string& problem) {
  HMODULE loaded = load_library(win32::widen(library));
  void* found =
      loaded == nullptr ? nullptr : reinterpret_cast<void*>(::GetProcAddress(loaded, name));
  if (found == nullptr) {
    const auto code = static_cast<int>(::GetLastError());
    problem = std::string(library) + ": " + code_text(code);
  }
  return found;
}

} // namespace dscheckpoint::aio
