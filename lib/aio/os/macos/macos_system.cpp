#include "aio/system.hpp"

#include "aio/local_ranks.hpp"

#include <mach/vm_inherit.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

namespace dscheckpoint::aio {

std::byte* map_pages(std::size_t size_bytes) {
  void* data = ::mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  ::minherit(data, size_bytes, VM_INHERIT_NONE); // a refusal costs a child only memory
  return static_cast<std::byte*>(data);
}

void unmap_pages(std::byte* data, std::size_t size_bytes) { ::munmap(data, size_bytes); }

// There are no huge pages to ask for, and no call maps pages ahead of their use.
void prefer_huge_pages(void* /*data*/, std::size_t /*size_bytes*/) {}
bool merge_into_huge_page(void* /*data*/) { return false; }
void prefault(void* /*data*/, std::size_t /*size_bytes*/) {}

std::uint64_t usable_memory_bytes() {
  return static_cast<std::uint64_t>(::sysconf(_SC_PHYS_PAGES)) * os_page_bytes() /
         local_ranks().on_machine;
}

unsigned usable_cores() {
  return static_cast<unsigned>(std::max(1L, ::sysconf(_SC_NPROCESSORS_ONLN)));
}

void fill_random(std::span<std::byte> out) { ::arc4random_buf(out.data(), out.size()); }

} // namespace dscheckpoint::aio
