// Temporary folders, whole files and seeded bytes for tests.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace dscheckpoint::testing {

// A new folder under the system's temporary one, removed with its contents at the end.
class Scratch {
public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }

private:
  std::filesystem::path path_;
};

std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, std::string_view bytes);
// False, with a message, where links need a privilege or do not exist, as on Windows.
bool try_symlink(const std::filesystem::path& target, const std::filesystem::path& link);
std::string random_bytes(std::size_t size, std::uint64_t seed);

} // namespace dscheckpoint::testing
