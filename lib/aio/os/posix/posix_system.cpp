#include "aio/system.hpp"

#include "aio/paths.hpp"

#include <dlfcn.h>
#include <pwd.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

namespace dscheckpoint::aio {

int lock_pages(std::byte* data, std::size_t size_bytes) {
  return ::mlock(data, size_bytes) == 0 ? 0 : errno;
}

std::size_t os_page_bytes() { return static_cast<std::size_t>(::sysconf(_SC_PAGESIZE)); }

std::uint64_t process_id() { return static_cast<std::uint64_t>(::getpid()); }

std::string environment(const char* name) {
  const char* value = std::getenv(name); // NOLINT(*-mt-unsafe)
  return value != nullptr ? value : "";
}

void* find_in_library(const char* library, const char* name, std::string& problem) {
  void* loaded = ::dlopen(library, RTLD_NOW | RTLD_LOCAL);
  void* found = loaded == nullptr ? nullptr : ::dlsym(loaded, name);
  if (found == nullptr) problem = ::dlerror();
  return found;
}

std::string name_problem(std::string_view name) {
  return name.size() > 255 ? "it is longer than 255 bytes" : "";
}

std::string name_key(std::string_view path) { return std::string(path); }

Path absolute_path(const Path& path) {
  std::error_code error;
  Path absolute = std::filesystem::absolute(path, error);
  check(status_of(error.value(), "getcwd"), path);
  return absolute;
}

Path home_folder(const std::string& user) {
  const std::string variable = user.empty() ? environment("HOME") : "";
  if (!variable.empty()) return variable;
  passwd entry{};
  passwd* found = nullptr;
  std::vector<char> buffer(std::size_t{64} << 10);
  const int code = user.empty()
                       ? ::getpwuid_r(::getuid(), &entry, buffer.data(), buffer.size(), &found)
                       : ::getpwnam_r(user.c_str(), &entry, buffer.data(), buffer.size(), &found);
  return code == 0 && found != nullptr ? entry.pw_dir : "";
}

bool is_root(const Path& path) { return !path.has_relative_path(); }

std::string spelling_problem(const Path& /*path*/) { return {}; }

} // namespace dscheckpoint::aio
