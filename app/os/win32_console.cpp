#include "aio/os/windows/win32.hpp"
#include "aio/paths.hpp"
#include "aio/system.hpp"
#include "app/console.hpp"
#include "base/failure.hpp"

#include <algorithm>
#include <atomic>
#include <csignal>

namespace dscheckpoint::aio::console {
namespace {

std::atomic<int> received_signal{0};

BOOL WINAPI note_event(DWORD event) {
  const bool from_keyboard = event == CTRL_C_EVENT || event == CTRL_BREAK_EVENT;
  received_signal = from_keyboard ? SIGINT : SIGTERM;
  // After any other event the process is ended when this returns, or else some seconds later.
  if (!from_keyboard) ::Sleep(INFINITE);
  return TRUE;
}

HANDLE stream_of(Output output) {
  return ::GetStdHandle(output == Output::results ? STD_OUTPUT_HANDLE : STD_ERROR_HANDLE);
}

bool is_console(HANDLE stream) {
  DWORD mode = 0;
  return ::GetConsoleMode(stream, &mode) != FALSE;
}

// `put` is WriteFile or WriteConsoleW, and `most` what one call of it is given.
template <class Unit, class Put>
int put_all(HANDLE stream, std::basic_string_view<Unit> value, std::size_t most, Put put) {
  while (!value.empty()) {
    auto size = static_cast<DWORD>(std::min(value.size(), most));
    if constexpr (sizeof(Unit) == sizeof(wchar_t)) {
      if (size > 1 && IS_HIGH_SURROGATE(value[size - 1])) --size;
    }
    DWORD done = 0;
    if (put(stream, value.data(), size, &done, nullptr) == FALSE) return win32::last_error("").code;
    if (done == 0) return ERROR_WRITE_FAULT;
    value.remove_prefix(done);
  }
  return 0;
}

// FindFirstFile's own matching also tries 8.3 names, so that *.bin would take a.binary.
bool fits_pattern(std::wstring_view pattern, std::wstring_view name) {
  std::size_t at = 0;
  std::size_t after_star = std::wstring_view::npos;
  std::size_t retry = 0;
  for (std::size_t next = 0; next < name.size();) {
    if (at < pattern.size() && pattern[at] == L'*') {
      after_star = ++at;
      retry = next;
    } else if (at < pattern.size() && (pattern[at] == L'?' || pattern[at] == name[next])) {
      next += pattern[at++] == L'?' && IS_HIGH_SURROGATE(name[next]) ? 2 : 1;
    } else if (after_star != std::wstring_view::npos) {
      at = after_star;
      next = ++retry;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of(L'*', at) == std::wstring_view::npos;
}

std::size_t first_wildcard(std::string_view path) {
  const bool verbatim = path.starts_with(R"(\\?\)") || path.starts_with("//?/");
  return path.find_first_of("*?", verbatim ? 4 : 0);
}

// As in a Unix shell: in order, and only a pattern that starts with a dot takes names that do.
void add_matches(Context& context, const std::string& path, std::vector<std::string>& out) {
  const std::size_t wildcard = first_wildcard(path);
  if (wildcard == std::string::npos) {
    if (status_if_present(context, from_utf8(path), Links::keep)) out.push_back(path);
    return;
  }
  const std::size_t start = path.find_last_of("/\\:", wildcard) + 1;
  const std::size_t end = std::min(path.find_first_of("/\\", wildcard), path.size());
  const std::string before = path.substr(0, start);
  const Path folder = from_utf8(before + ".");
  const std::optional<FileStatus> found = status_if_present(context, folder);
  if (!found || found->type != FileType::directory) return;
  const std::wstring pattern = win32::widen(name_key(path.substr(start, end - start)));
  for (const std::string& name : list_directory(context, folder)) {
    if (name.starts_with('.') && !pattern.starts_with(L'.')) continue;
    if (!fits_pattern(pattern, win32::widen(name_key(name)))) continue;
    if (first_wildcard(name) != std::string::npos) refuse("{} cannot be opened", quote(name));
    const bool needs_folder = end < path.size();
    const auto match = needs_folder ? status_if_present(context, folder / from_utf8(name)) : found;
    if (match && match->type == FileType::directory) {
      add_matches(context, before + name + path.substr(end), out);
    }
  }
}

} // namespace

std::vector<std::string> expand_wildcards(const std::string& argument) {
  if (first_wildcard(argument) == std::string::npos) return {argument};
  Context context({});
  std::vector<std::string> paths;
  add_matches(context, argument, paths);
  if (paths.empty()) check(status_of(ERROR_FILE_NOT_FOUND, "match"), from_utf8(argument));
  return paths;
}

void prepare_process() {
  for (const DWORD number : {STD_OUTPUT_HANDLE, STD_ERROR_HANDLE}) {
    if (DWORD flags = 0; ::GetHandleInformation(::GetStdHandle(number), &flags) != FALSE) continue;
    check(win32::checked(::SetStdHandle(number, nullptr), "SetStdHandle"), {});
  }
  ::SetErrorMode(::GetErrorMode() | SEM_FAILCRITICALERRORS); // no dialog for an empty drive
  check(win32::checked(::SetConsoleCtrlHandler(note_event, TRUE), "SetConsoleCtrlHandler"), {});
}

int stop_signal() { return received_signal; }

// A console takes UTF-16 whatever its code page. Files and pipes get UTF-8.
int write(Output output, std::string_view value) {
  HANDLE stream = stream_of(output);
  if (!is_console(stream)) return put_all(stream, value, std::size_t{1} << 20, ::WriteFile);
  return put_all<wchar_t>(stream, win32::widen(value), 8192, ::WriteConsoleW);
}

bool is_broken_pipe(int code) {
  return code == ERROR_BROKEN_PIPE || code == ERROR_NO_DATA || code == ERROR_PIPE_NOT_CONNECTED;
}

unsigned terminal_columns(Output output) {
  CONSOLE_SCREEN_BUFFER_INFO screen{};
  if (::GetConsoleScreenBufferInfo(stream_of(output), &screen) == FALSE) return 0;
  return static_cast<unsigned>(screen.srWindow.Right - screen.srWindow.Left + 1);
}

bool enable_colour(Output output) {
  DWORD mode = 0;
  return ::GetConsoleMode(stream_of(output), &mode) != FALSE &&
         ::SetConsoleMode(stream_of(output), mode | ENABLE_VIRTUAL_TERMINAL_PROCESSING) != FALSE;
}

} // namespace dscheckpoint::aio::console
