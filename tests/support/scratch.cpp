#include "support/scratch.hpp"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <iostream>
#include <random>

namespace dscheckpoint::testing {

Scratch::Scratch() {
  std::random_device device;
  do {
    path_ = std::filesystem::temp_directory_path() / ("dscheckpoint-" + std::to_string(device()));
  } while (!std::filesystem::create_directory(path_));
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string read_file(const std::filesystem::path& path) {
  std::string bytes(std::filesystem::file_size(path), '\0');
  std::ifstream file(path, std::ios::binary);
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file.read(bytes.data(), static_cast<std::streamsize>(bytes.size()));
  return bytes;
}

void write_file(const std::filesystem::path& path, std::string_view bytes) {
  std::ofstream file(path, std::ios::binary);
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file.write(bytes.data(), static_cast<std::streamsize>(bytes.size()));
  file.close();
}

bool try_symlink(const std::filesystem::path& target, const std::filesystem::path& link) {
  std::error_code refusal;
  std::filesystem::is_directory(target)
      ? std::filesystem::create_directory_symlink(target, link, refusal)
      : std::filesystem::create_symlink(target, link, refusal);
  if (refusal) std::cout << "skipped: a symbolic link (" << refusal.message() << ")\n";
  return !refusal;
}

std::string random_bytes(std::size_t size, std::uint64_t seed) {
  std::string bytes(size, '\0');
  std::mt19937_64 generator(seed);
  for (std::size_t at = 0; at < size; at += sizeof(std::uint64_t)) {
    const std::uint64_t word = generator();
    std::memcpy(&bytes[at], &word, std::min(sizeof word, size - at));
  }
  return bytes;
}

} // namespace dscheckpoint::testing
