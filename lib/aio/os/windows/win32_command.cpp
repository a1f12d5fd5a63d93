// As AWS's tools do on Windows, this runs the command line without a shell.
#include "aio/command.hpp"
#include "aio/os/windows/win32.hpp"

#include <array>
#include <memory>
#include <vector>

namespace dscheckpoint::aio {
namespace {

// A copy of `handle` that a child can inherit. It is empty if there is no such handle, as for the
// standard streams of a program without a console.
win32::Owned inheritable(HANDLE handle) {
  HANDLE self = ::GetCurrentProcess();
  HANDLE copy = nullptr;
  if (handle == nullptr || handle == INVALID_HANDLE_VALUE ||
      ::DuplicateHandle(self, handle, self, &copy, 0, TRUE, DUPLICATE_SAME_ACCESS) == FALSE) {
    return {};
  }
  return win32::Owned(copy);
}

// Starts a process that prints into `output`, and inherits only its three standard streams. The
// result is empty if that fails.
win32::Owned start_process(std::wstring command, const win32::Owned& output) {
  const std::array streams{inheritable(::GetStdHandle(STD_INPUT_HANDLE)), inheritable(output.get()),
                           inheritable(::GetStdHandle(STD_ERROR_HANDLE))};
  if (!streams[1]) return {};
  std::vector<HANDLE> inherited;
  for (const win32::Owned& stream : streams) {
    if (stream) inherited.push_back(stream.get());
  }

  SIZE_T list_bytes = 0;
  ::InitializeProcThreadAttributeList(nullptr, 1, 0, &list_bytes); // fails, and gives the size
  std::vector<std::byte> list_memory(list_bytes);
  auto* list = reinterpret_cast<LPPROC_THREAD_ATTRIBUTE_LIST>(list_memory.data());
  if (::InitializeProcThreadAttributeList(list, 1, 0, &list_bytes) == FALSE) return {};
  const auto destroy = [](auto* each) { ::DeleteProcThreadAttributeList(each); };
  const std::unique_ptr<std::remove_pointer_t<decltype(list)>, decltype(destroy)> owned(list,
                                                                                        destroy);
  if (::UpdateProcThreadAttribute(list, 0, PROC_THREAD_ATTRIBUTE_HANDLE_LIST, inherited.data(),
                                  inherited.size() * sizeof(HANDLE), nullptr, nullptr) == FALSE) {
    return {};
  }

  STARTUPINFOEXW startup{};
  startup.StartupInfo.cb = sizeof startup;
  startup.StartupInfo.dwFlags = STARTF_USESTDHANDLES;
  startup.StartupInfo.hStdInput = streams[0].get();
  startup.StartupInfo.hStdOutput = streams[1].get();
  startup.StartupInfo.hStdError = streams[2].get();
  startup.lpAttributeList = list;
  PROCESS_INFORMATION started{};
  if (::CreateProcessW(nullptr, command.data(), nullptr, nullptr, TRUE,
                       EXTENDED_STARTUPINFO_PRESENT, nullptr, nullptr, &startup.StartupInfo,
                       &started) == FALSE) {
    return {};
  }
  const win32::Owned thread(started.hThread);
  return win32::Owned(started.hProcess);
}

// Never waits. Returns whether `output` has grown. What exceeds its limit is dropped.
bool read_some(const win32::Owned& pipe, std::string& output) {
  std::array<char, 4096> chunk{};
  DWORD count = 0;
  if (::PeekNamedPipe(pipe.get(), nullptr, 0, nullptr, &count, nullptr) == FALSE || count == 0 ||
      ::ReadFile(pipe.get(), chunk.data(), static_cast<DWORD>(chunk.size()), &count, nullptr) ==
          FALSE ||
      output.size() >= most_output_bytes) {
    return false;
  }
  output.append(chunk.data(), count);
  return true;
}

} // namespace

std::optional<std::string> output_of(const std::string& command,
                                     const std::function<bool()>& may_go_on) {
  HANDLE read_end = nullptr;
  HANDLE write_end = nullptr;
  if (::CreatePipe(&read_end, &write_end, nullptr, 0) == FALSE) return std::nullopt;
  const win32::Owned pipe(read_end);
  const win32::Owned process = start_process(win32::widen(command), win32::Owned(write_end));
  if (!process) return std::nullopt;

  const auto kill = [](HANDLE child) { ::TerminateProcess(child, 1); }; // unless it has ended
  const std::unique_ptr<void, decltype(kill)> running(process.get(), kill);

  std::string output;
  while (::WaitForSingleObject(process.get(), read_some(pipe, output) ? 0 : 10) == WAIT_TIMEOUT) {
    if (!may_go_on()) return std::nullopt;
  }
  while (read_some(pipe, output)) {}
  DWORD exit_code = 0;
  if (::GetExitCodeProcess(process.get(), &exit_code) == FALSE || exit_code != 0)
    return std::nullopt;
  return output;
}

} // namespace dscheckpoint::aio
