// One libFuzzer program for all targets, since linking takes longer than a short run.
//
//   DSCHECKPOINT_FUZZ_SEEDS=FOLDER fuzzer      writes FOLDER/TARGET/seed-N for every target
//   DSCHECKPOINT_FUZZ_TARGET=TARGET fuzzer ... fuzzes one
#include "dscheckpoint/error.hpp"
#include "fuzz/target.hpp"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>

namespace dscheckpoint::fuzz {
namespace {

void (*chosen)(std::string_view) = nullptr;

void write_seeds(const FuzzTarget& target, const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  for (std::size_t i = 0; i < target.seeds.size(); ++i) {
    // A seed that the parser has come to reject would leave the fuzzer stuck at the door.
    surely([&] { target.run(target.seeds[i]); });
    std::ofstream file(folder / ("seed-" + std::to_string(i)), std::ios::binary);
    file << target.seeds[i];
    file.close();
    ensure(file.good(), "the seed is written");
  }
}

void initialize() {
  std::vector<FuzzTarget> targets = checkpoint_targets();
  for (FuzzTarget& target : foreign_targets()) targets.push_back(std::move(target));
  for (FuzzTarget& target : group_targets()) targets.push_back(std::move(target));
  for (FuzzTarget& target : text_targets()) targets.push_back(std::move(target));
  if (const char* folder = std::getenv("DSCHECKPOINT_FUZZ_SEEDS")) {
    for (const FuzzTarget& target : targets) {
      write_seeds(target, std::filesystem::path(folder) / target.name);
    }
    std::_Exit(0);
  }
  const char* name = std::getenv("DSCHECKPOINT_FUZZ_TARGET");
  for (const FuzzTarget& target : targets) {
    if (name != nullptr && target.name == name) chosen = target.run;
  }
  if (chosen != nullptr) return;
  std::cerr << "Set DSCHECKPOINT_FUZZ_TARGET to one of:";
  for (const FuzzTarget& target : targets) std::cerr << ' ' << target.name;
  std::cerr << '\n';
  std::_Exit(2);
}

void run(std::string_view input) {
  try {
    chosen(input);
  } catch (const Error& error) {
    ensure(error.kind() == ErrorKind::damaged || error.kind() == ErrorKind::usage,
           "bad input is damage or wrong usage");
    for (const char letter : std::string_view(error.what())) {
      ensure(static_cast<unsigned char>(letter) >= ' ', "a message holds no control character");
    }
  }
}

} // namespace

void ensure(bool holds, const char* claim) {
  if (holds) return;
  std::cerr << "This does not hold: " << claim << '\n';
  std::abort();
}

std::size_t take_number(std::string_view& input, std::size_t size_bytes) {
  std::size_t number = 0;
  for (std::size_t i = 0; i < size_bytes && !input.empty(); ++i, input.remove_prefix(1)) {
    number |= std::size_t{static_cast<unsigned char>(input.front())} << (8 * i);
  }
  return number;
}

} // namespace dscheckpoint::fuzz

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  dscheckpoint::fuzz::initialize();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  dscheckpoint::fuzz::run({data, size});
  return 0;
}
