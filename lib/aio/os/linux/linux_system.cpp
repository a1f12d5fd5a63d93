#include "aio/system.hpp"

#include "aio/os/linux/cgroup.hpp"
#include "base/numbers.hpp"

#include <sched.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <fstream>
#include <random>

namespace dscheckpoint::aio {
namespace {

bool wants_huge_pages(std::size_t size_bytes) { return size_bytes >= huge_page_bytes / 2; }

std::size_t mapped_size(std::size_t size_bytes) {
  return round_up(size_bytes, wants_huge_pages(size_bytes) ? huge_page_bytes : os_page_bytes());
}

// The kernel merges pages on request even where the administrator has switched huge pages off.
bool allows_huge_pages() {
  std::string setting;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), setting);
  return !setting.empty() && setting.find("[never]") == setting.npos;
}

} // namespace

std::byte* map_pages(std::size_t size_bytes) {
  const std::size_t size = mapped_size(size_bytes);
  // Only an aligned range gets huge pages: map more than needed and cut off both ends.
  const std::size_t slack = wants_huge_pages(size_bytes) ? huge_page_bytes : 0;
  void* mapping =
      ::mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  auto* data = static_cast<std::byte*>(mapping);
  if (slack > 0) {
    const auto address = reinterpret_cast<std::uintptr_t>(mapping);
    const std::size_t head = round_up(address, huge_page_bytes) - address;
    if (head > 0) ::munmap(data, head);
    data += head;
    ::munmap(data + size, slack - head);
    ::madvise(data, size, MADV_HUGEPAGE); // only speed depends on it
  }
  // Should this be refused, a transfer that a fork corrupts still fails its block's checksum.
  ::madvise(data, size, MADV_DONTFORK);
  return data;
}

void unmap_pages(std::byte* data, std::size_t size_bytes) {
  ::munmap(data, mapped_size(size_bytes));
}

void prefer_huge_pages(void* data, std::size_t size_bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::size_t head = round_up(address, huge_page_bytes) - address;
  if (size_bytes < head + huge_page_bytes) return;
  ::madvise(static_cast<std::byte*>(data) + head, round_down(size_bytes - head, huge_page_bytes),
            MADV_HUGEPAGE);
}

bool merge_into_huge_page(void* data) {
  constexpr int collapse = 25;             // MADV_COLLAPSE, from Linux 6.1
  static std::atomic<bool> allowed{false}; // as in usable_cores()
  if (!allowed) allowed = os_page_bytes() == limits::page_bytes && allows_huge_pages();
  std::array<unsigned char, huge_page_bytes / limits::page_bytes> present{};
  if (!allowed || ::mincore(data, huge_page_bytes, present.data()) != 0) return allowed;
  // Memory that the allocator has used before would only be copied.
  const auto count = std::ranges::count_if(present, [](unsigned char page) { return page & 1U; });
  if (count > std::ssize(present) / 4) return true;
  return ::madvise(data, huge_page_bytes, collapse) == 0 || errno != ENOMEM;
}

void prefault(void* data, std::size_t size_bytes) {
  constexpr int populate_write = 23; // MADV_POPULATE_WRITE; before Linux 5.14 it fails harmlessly
  const std::size_t lead = reinterpret_cast<std::uintptr_t>(data) % os_page_bytes();
  ::madvise(static_cast<std::byte*>(data) - lead, lead + size_bytes, populate_write);
}

std::uint64_t usable_memory_bytes() {
  const LocalRanks ranks = local_ranks();
  std::uint64_t bytes =
      static_cast<std::uint64_t>(::sysconf(_SC_PHYS_PAGES)) * os_page_bytes() / ranks.on_machine;
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    rlimit limit{};
    if (::getrlimit(resource, &limit) == 0) bytes = std::min<std::uint64_t>(bytes, limit.rlim_cur);
  }
  return std::min(bytes, cgroup_memory_share("", ranks).value_or(bytes));
}

unsigned usable_cores() {
  // Reading the quota takes a dozen files, so it is read once. A static's initialiser would do that
  // under a lock, which a fork could leave held.
  static std::atomic<std::uint64_t> quota_cores{0};
  if (quota_cores == 0) quota_cores = cgroup_cores("").value_or(UINT64_MAX);
  cpu_set_t allowed;
  const long cores = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0
                         ? CPU_COUNT(&allowed)
                         : std::max(1L, ::sysconf(_SC_NPROCESSORS_ONLN));
  return static_cast<unsigned>(std::min(static_cast<std::uint64_t>(cores), quota_cores.load()));
}

void fill_random(std::span<std::byte> out) {
  if (::getrandom(out.data(), out.size(), 0) == static_cast<ssize_t>(out.size())) return;
  std::random_device device;
  for (std::byte& value : out) value = static_cast<std::byte>(device());
}

} // namespace dscheckpoint::aio
