// What the library needs from the OS besides files: memory and facts about the process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace dscheckpoint::aio {

// Zeroed pages that a forked child does not inherit; null if there is no memory.
std::byte* map_pages(std::size_t size_bytes);
void unmap_pages(std::byte* data, std::size_t size_bytes);
int lock_pages(std::byte* data, std::size_t size_bytes); // an OS code, or 0

inline constexpr std::size_t huge_page_bytes = std::size_t{2} << 20;

// Asks for huge pages behind fresh memory that is about to be filled. Only speed depends on it.
void prefer_huge_pages(void* data, std::size_t size_bytes);
// Puts one huge page behind an aligned range of such memory in which a few pages are in use, and
// keeps their content. Returns false if the OS cannot, so that it is no use to ask for more.
bool merge_into_huge_page(void* data);
// Maps such memory in one call, where touching it would take a fault for each page.
void prefault(void* data, std::size_t size_bytes);
// This process's share of the machine's memory, or of the tightest limit on it. The ranks of a job
// that run on one machine get equal shares.
std::uint64_t usable_memory_bytes();
std::size_t os_page_bytes(); // 16 or 64 KiB on some Arm systems, whatever the format's page is

std::uint64_t process_id();
// The value of an environment variable, or "" if it is unset. Use this in place of std::getenv,
// which on Windows gives no UTF-8 and misses what Python's C runtime has set since start-up.
std::string environment(const char* name);
unsigned usable_cores(); // those it may run on, or fewer under a CPU quota
void fill_random(std::span<std::byte> out);
// A function of a shared library of the system or of the wheel, which stays loaded. Null, with
// `problem` set, if either is missing.
void* find_in_library(const char* library, const char* name, std::string& problem);

// Why this OS cannot hold a file or folder called `name`; empty if it can.
std::string name_problem(std::string_view name);
// A key that is equal for two paths if this OS takes them for the same file.
std::string name_key(std::string_view path);

} // namespace dscheckpoint::aio
