// Win32 error codes: what each means to the portable code, and the system's words for it.
#include "aio/os/windows/win32.hpp"
#include "base/text.hpp"

#include <array>

namespace dscheckpoint::aio {
namespace {

Cause cause_of(int code) {
  switch (code) {
  case ERROR_SUCCESS: return Cause::none;
  case ERROR_FILE_NOT_FOUND:
  case ERROR_PATH_NOT_FOUND:
  case ERROR_DIRECTORY:
  case ERROR_DELETE_PENDING: return Cause::not_found;
  case ERROR_FILE_EXISTS:
  case ERROR_ALREADY_EXISTS:
  case ERROR_DIR_NOT_EMPTY: return Cause::exists;
  case ERROR_DISK_FULL:
  case ERROR_HANDLE_DISK_FULL:
  case 1295: // ERROR_DISK_QUOTA_EXCEEDED, which MinGW lacks
  case ERROR_FILE_TOO_LARGE: return Cause::no_space;
  case ERROR_ACCESS_DENIED:
  case ERROR_NETWORK_ACCESS_DENIED:
  case ERROR_WRITE_PROTECT:
  case ERROR_PRIVILEGE_NOT_HELD: return Cause::permission;
  case ERROR_TOO_MANY_OPEN_FILES: return Cause::too_many_files;
  case ERROR_INVALID_FUNCTION:
  case ERROR_NOT_SUPPORTED:
  case ERROR_CALL_NOT_IMPLEMENTED:
  case ERROR_INVALID_LEVEL:
  case ERROR_NOT_SAME_DEVICE: return Cause::unsupported;
  case 327: // ERROR_OFFSET_ALIGNMENT_VIOLATION, which MinGW lacks
  case ERROR_INVALID_PARAMETER: return Cause::invalid;
  // Another program, often a virus scanner, has the file for a moment.
  case ERROR_SHARING_VIOLATION:
  case ERROR_LOCK_VIOLATION:
  // Too much is in flight.
  case ERROR_INVALID_USER_BUFFER:
  case ERROR_NOT_ENOUGH_MEMORY:
  case ERROR_NOT_ENOUGH_QUOTA:
  case ERROR_WORKING_SET_QUOTA:
  case ERROR_NO_SYSTEM_RESOURCES: return Cause::transient;
  default: return Cause::other;
  }
}

} // namespace

Status status_of(int code, const char* call) { return {cause_of(code), code, call}; }

std::string code_text(int code) {
  std::array<wchar_t, 1024> buffer{};
  const DWORD size = ::FormatMessageW(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS |
                                          FORMAT_MESSAGE_MAX_WIDTH_MASK,
                                      nullptr, static_cast<DWORD>(code), 0, buffer.data(),
                                      static_cast<DWORD>(buffer.size()), nullptr);
  std::string words = win32::narrow({buffer.data(), size});
  words.erase(words.find_last_not_of(". \r\n") + 1);
  return words.empty() ? text("Win32 error {}", static_cast<DWORD>(code)) : words;
}

Status win32::last_error(const char* call) {
  const DWORD code = ::GetLastError();
  return status_of(static_cast<int>(code == ERROR_SUCCESS ? ERROR_GEN_FAILURE : code), call);
}

} // namespace dscheckpoint::aio
