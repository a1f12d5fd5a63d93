#include "aio/system.hpp"

#include "aio/local_ranks.hpp"
#include "aio/os/windows/win32.hpp"

#include <algorithm>
#include <bit>
#include <random>

namespace dscheckpoint::aio {

std::byte* map_pages(std::size_t size_bytes) {
  return static_cast<std::byte*>(
      ::VirtualAlloc(nullptr, size_bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE));
}

void unmap_pages(std::byte* data, std::size_t /*size_bytes*/) {
  ::VirtualFree(data, 0, MEM_RELEASE);
}

int lock_pages(std::byte* data, std::size_t size_bytes) {
  const auto lock = [&] { return win32::checked(::VirtualLock(data, size_bytes), "").code; };
  const int refusal = lock();
  if (refusal != ERROR_WORKING_SET_QUOTA) return refusal;
  // A process may lock only its minimum working set, which starts at some 200 KiB.
  HANDLE self = ::GetCurrentProcess();
  SIZE_T least = 0;
  SIZE_T most = 0;
  const bool raised = ::GetProcessWorkingSetSize(self, &least, &most) != FALSE &&
                      ::SetProcessWorkingSetSize(self, least + size_bytes, most + size_bytes) != 0;
  return raised ? lock() : refusal;
}

// Large pages need a privilege, and cannot be had for memory that is already allocated.
void prefer_huge_pages(void* /*data*/, std::size_t /*size_bytes*/) {}

bool merge_into_huge_page(void* /*data*/) { return false; }

// No call maps pages that have never been touched.
void prefault(void* /*data*/, std::size_t /*size_bytes*/) {}

std::uint64_t usable_memory_bytes() {
  MEMORYSTATUSEX machine{};
  machine.dwLength = sizeof machine;
  std::uint64_t bytes =
      ::GlobalMemoryStatusEx(&machine) != FALSE ? machine.ullTotalPhys : std::uint64_t{1} << 30;
  const std::uint64_t ranks = local_ranks().on_machine;
  bytes /= ranks;
  JOBOBJECT_EXTENDED_LIMIT_INFORMATION job{};
  if (::QueryInformationJobObject(nullptr, JobObjectExtendedLimitInformation, &job, sizeof job,
                                  nullptr) != FALSE) {
    const DWORD limited = job.BasicLimitInformation.LimitFlags;
    if ((limited & JOB_OBJECT_LIMIT_JOB_MEMORY) != 0) {
      bytes = std::min<std::uint64_t>(bytes, job.JobMemoryLimit / ranks);
    }
    if ((limited & JOB_OBJECT_LIMIT_PROCESS_MEMORY) != 0) {
      bytes = std::min<std::uint64_t>(bytes, job.ProcessMemoryLimit);
    }
  }
  return bytes;
}

std::size_t os_page_bytes() {
  SYSTEM_INFO machine{};
  ::GetSystemInfo(&machine);
  return machine.dwPageSize;
}

std::uint64_t process_id() { return ::GetCurrentProcessId(); }

std::string environment(const char* name) {
  const std::wstring wide_name = win32::widen(name);
  for (std::wstring value(MAX_PATH, L'\0');;) {
    const DWORD size = ::GetEnvironmentVariableW(wide_name.c_str(), value.data(),
                                                 static_cast<DWORD>(value.size()));
    const bool whole = size < value.size();
    value.resize(size);
    if (whole) return win32::narrow(value);
  }
}

unsigned usable_cores() {
  DWORD_PTR allowed = 0;
  DWORD_PTR present = 0;
  // There is no mask for a process that spans several groups of processors.
  if (::GetProcessAffinityMask(::GetCurrentProcess(), &allowed, &present) != 0 && allowed != 0) {
    return static_cast<unsigned>(std::popcount(allowed));
  }
  return std::max<unsigned>(1, ::GetActiveProcessorCount(ALL_PROCESSOR_GROUPS));
}

void fill_random(std::span<std::byte> out) {
  std::random_device device; // the system's generator with MSVC, the processor's with MinGW
  for (std::byte& value : out) value = static_cast<std::byte>(device());
}

} // namespace dscheckpoint::aio
