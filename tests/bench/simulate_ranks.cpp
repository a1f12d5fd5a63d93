// simulate_ranks FOLDER RANKS saves FOLDER/first and then FOLDER/second, in which each rank has one
// row of each of 1,000 tensors of 64 shapes. It prints a line of JSON for each save.
#include "support/simulated_ranks.hpp"

#include <array>
#include <fstream>
#include <iostream>

namespace {

namespace dsc = dscheckpoint;

// Byte C of rank R's rows is the low byte of R + C.
dsc::Contents contents_of(std::uint32_t size, std::uint32_t rank) {
  static const auto bytes = [] {
    std::array<unsigned char, 512> counting{};
    for (std::size_t i = 0; i < counting.size(); ++i) counting[i] = static_cast<unsigned char>(i);
    return counting;
  }();
  dsc::Contents contents;
  for (std::uint64_t index = 0; index < 1000; ++index) {
    const std::uint64_t width = 1 + index % 64;
    contents.tensors.push_back({"layers." + std::to_string(index) + ".weight",
                                dsc::DType::u8,
                                {size, width},
                                {&bytes[rank % 256], width},
                                dsc::Box{{rank, 0}, {1, width}}});
  }
  return contents;
}

// getrusage() would count the peak of the process that has started this one.
std::uint64_t peak_kib() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (word == "VmHWM:" && status >> word) return std::stoull(word);
  }
  throw std::runtime_error("/proc/self/status has no VmHWM");
}

} // namespace

int main(int count, char** arguments) try {
  if (count != 3) throw std::invalid_argument("usage: simulate_ranks FOLDER RANKS");
  const auto size = static_cast<std::uint32_t>(std::stoul(arguments[2]));
  for (const char* name : {"first", "second"}) {
    const dsc::testing::SimulatedSave found = dsc::testing::simulate_save(
        size, std::bind_front(contents_of, size), std::filesystem::path(arguments[1]) / name, {});
    std::cout << R"({"seconds":)" << found.leader_seconds << R"(,"note_bytes":)" << found.note_bytes
              << R"(,"peak_kib":)" << peak_kib() << "}\n";
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
