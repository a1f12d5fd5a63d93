// A fuzz target: a parser, what must hold of all that it accepts, and inputs to start from.
// Where a format has a checksum, the target recomputes it, so that mutations reach the code behind
// it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace dscheckpoint::fuzz {

struct FuzzTarget {
  std::string name;
  // Returns if the input was accepted, and throws dscheckpoint::Error if not.
  void (*run)(std::string_view input);
  std::vector<std::string> seeds; // each is accepted
};

std::vector<FuzzTarget> checkpoint_targets();
std::vector<FuzzTarget> foreign_targets();
std::vector<FuzzTarget> group_targets();
std::vector<FuzzTarget> text_targets();

// Aborts unless `holds`, which makes libFuzzer keep the input.
void ensure(bool holds, const char* claim);

// Runs work that may not throw, such as parsing what we have just written.
template <class Work> auto surely(Work work) noexcept { return work(); }

// Takes a little-endian number off the front of `input`. Missing bytes count as zero.
std::size_t take_number(std::string_view& input, std::size_t size_bytes);

} // namespace dscheckpoint::fuzz
