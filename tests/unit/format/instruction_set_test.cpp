// Every instruction set that this processor has, against the portable code.
#include "format/checksum.hpp"
#include "format/codec/fold.hpp"
#include "format/codec/planes.hpp"
#include "format/codec/tier.hpp"
#include "format/codec/tiered.hpp"
#include "unit/common.hpp"
#include "unit/instruction_sets.hpp"
#include "unit/weights.hpp"

#include <array>

namespace dscheckpoint::testing {
namespace {

using format::InstructionSet;

TEST_CASE("every instruction set gives the same checksums", "[codec]") {
  const InstructionSet set = each_instruction_set();
  std::string bytes = random_bytes(70'000, 1);
  const auto check = [&](std::size_t size) {
    const std::span part = span_of(bytes).last(size); // so that the alignment varies
    CAPTURE(set, size);
    REQUIRE(format::checksum(part, set) == format::checksum(part, InstructionSet::portable));
  };
  for (std::size_t size = 0; size < 3300; ++size) check(size);
  for (const std::size_t size : {4095U, 4096U, 4097U, 65'536U, 70'000U}) check(size);
}

TEST_CASE("every instruction set gives the same planes and the same elements", "[codec]") {
  const InstructionSet set = each_instruction_set();
  const unsigned width = GENERATE(2U, 4U);
  for (std::size_t count = 0; count < 200; ++count) {
    std::string source = random_bytes(1 + count * width, count);
    const std::byte* elements = span_of(source).data() + 1; // not aligned
    std::array<std::string, 4> results;
    results.fill(std::string(4 * count + 64, '?')); // with a margin that must stay as it is
    const auto planes_in = [&](std::string& bytes) {
      std::byte* first = span_of(bytes).data();
      return std::array{first, first + count, first + 2 * count, first + 3 * count};
    };
    const auto planes = planes_in(results[0]);
    format::split_planes(width, elements, count, planes.data(), set);
    format::split_planes_portable(width, elements, 0, count, planes_in(results[1]).data());
    format::join_planes(width, planes.data(), count, span_of(results[2]).data(), set);
    format::join_planes_portable(width, planes.data(), 0, count, span_of(results[3]).data());
    CAPTURE(set, count);
    REQUIRE(same(results[0], results[1]));
    REQUIRE(same(results[2], results[3]));
    REQUIRE(results[2].starts_with(source.substr(1)));
  }
}

TEST_CASE("every instruction set gives the same tiers", "[codec]") {
  const InstructionSet set = each_instruction_set();
  constexpr std::array symbols{std::byte{3}, std::byte{0}, std::byte{1}};
  for (const int spread : {0, 1, 3, 7, 255}) {
    for (std::size_t groups = 0; groups < 6; ++groups) {
      std::string values = random_bytes(groups * format::group_values, groups);
      for (char& value : values) value = static_cast<char>(value & spread);
      const auto through = [&](InstructionSet used) {
        std::string codes(groups * format::group_code_bytes, '?');
        std::string rest(values.size() + format::tier_slack_bytes, '?');
        std::string back(values.size(), '?');
        const std::size_t passed =
            format::tier_packer(used)(span_of(values).data(), groups, symbols.data(),
                                      span_of(codes).data(), span_of(rest).data());
        CHECK(format::tier_unpacker(used)(span_of(codes).data(), groups, symbols.data(),
                                          span_of(rest).data(), span_of(back).data()) == passed);
        CHECK(same(back, values));
        return codes + rest.substr(0, passed);
      };
      CAPTURE(set, spread, groups);
      CHECK(same(through(set), through(InstructionSet::portable)));
    }
  }
}

TEST_CASE("every instruction set refuses to fold a plane with one stray lowest bit", "[codec]") {
  const InstructionSet set = each_instruction_set();
  const bool odd = GENERATE(false, true);
  std::string plane = random_bytes(8 * (64 + 8), 1); // each eighth is a vector and a word
  for (char& value : plane) value = static_cast<char>((value & ~1) | (odd ? 1 : 0));
  std::string stored(plane.size(), '?');
  CHECK(format::fold(span_of(plane), odd, span_of(stored).data(), set));
  for (char& value : plane) {
    value ^= 1;
    REQUIRE_FALSE(format::fold(span_of(plane), odd, span_of(stored).data(), set));
    value ^= 1;
  }
}

TEST_CASE("every instruction set stores the same block, and decodes it to any address", "[codec]") {
  const InstructionSet set = each_instruction_set();
  const unsigned width = GENERATE(2U, 4U);
  format::TieredCodec codec(set);
  format::TieredCodec portable(InstructionSet::portable);
  std::string mixed = normal_weights(140'003, width);
  std::string positive = mixed;
  std::string negative = mixed;
  for (std::size_t top = width - 1; top < mixed.size(); top += width) {
    positive[top] &= '\x7F';
    negative[top] |= '\x80';
  }
  for (std::string* weights : {&mixed, &positive, &negative}) {
    for (const std::size_t size : {127U, 1024U, 5001U, 140'003U}) {
      const std::span block = span_of(*weights).first(size);
      const auto stored_by = [&](format::TieredCodec& used) {
        std::string stored(size + 100, '?');
        stored.resize(used.encode(block, width, span_of(stored)).value());
        return stored;
      };
      CAPTURE(set, width, size);
      std::string stored = stored_by(portable);
      REQUIRE(same(stored_by(codec), stored));
      for (const std::size_t offset : {0U, 1U, 2U, 35U, 64U}) {
        std::string out(offset + size + 256, '?');
        codec.decode(span_of(stored), span_of(out).subspan(offset, size));
        REQUIRE(
            same(out, std::string(offset, '?') + weights->substr(0, size) + std::string(256, '?')));
      }
    }
  }
}

} // namespace
} // namespace dscheckpoint::testing
