// Holds the NEON kernels to their portable twins. It needs nothing but them, so it cross-compiles.
#include "format/codec/planes.hpp"
#include "format/codec/tier.hpp"
#include "format/cpu.hpp"

#include <array>
#include <cstdio>
#include <random>
#include <vector>

namespace {

using namespace dscheckpoint::format;
using Bytes = std::vector<std::byte>;

Bytes noise(std::size_t size, unsigned mask) {
  std::mt19937 generator(static_cast<unsigned>(size));
  Bytes bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(generator() & mask);
  return bytes;
}

bool tiers_agree(std::size_t groups, unsigned mask) {
  constexpr std::array symbols{std::byte{3}, std::byte{0}, std::byte{1}};
  const Bytes values = noise(groups * group_values, mask);
  Bytes codes(groups * group_code_bytes);
  Bytes rest(values.size() + tier_slack_bytes);
  Bytes own_codes = codes;
  Bytes own_rest = rest;
  Bytes back(values.size());
  const std::size_t passed =
      pack_tier_portable(values.data(), groups, symbols.data(), codes.data(), rest.data());
  return pack_tier(values.data(), groups, symbols.data(), own_codes.data(), own_rest.data()) ==
             passed &&
         own_codes == codes && std::equal(&rest[0], &rest[passed], own_rest.begin()) &&
         unpack_tier(codes.data(), groups, symbols.data(), rest.data(), back.data()) == passed &&
         back == values;
}

bool planes_agree(unsigned width, std::size_t count) {
  const Bytes elements = noise(count * width, 255);
  Bytes expected(4 * count + 1);
  Bytes found = expected;
  Bytes back(elements.size());
  const auto planes_in = [&](Bytes& all) {
    return std::array{&all[0], &all[count], &all[2 * count], &all[3 * count]};
  };
  split_planes_portable(width, elements.data(), 0, count, planes_in(expected).data());
  split_planes(width, elements.data(), count, planes_in(found).data());
  join_planes(width, planes_in(expected).data(), count, back.data());
  return found == expected && back == elements;
}

} // namespace

int main() {
  bool agree = has_neon();
  for (std::size_t count = 0; count < 300; ++count) {
    agree = agree && planes_agree(2, count) && planes_agree(4, count);
    for (const unsigned mask : {0U, 1U, 3U, 7U, 255U}) agree = agree && tiers_agree(count, mask);
  }
  std::puts(agree ? "NEON gives the portable code's bytes" : "NEON differs, or is missing");
  return agree ? 0 : 1;
}
