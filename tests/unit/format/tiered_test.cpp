// The tiered codec. codec_test.cpp has every bit pattern, and when a save uses it.
#include "format/checksum.hpp"
#include "format/codec/codec.hpp"
#include "format/codec/tiered.hpp"
#include "unit/common.hpp"
#include "unit/instruction_sets.hpp"
#include "unit/weights.hpp"

namespace dscheckpoint::testing {
namespace {

// Returns the block as it is stored, having checked that this decodes to the block.
std::string through_tiers(std::string block, unsigned width) {
  format::TieredCodec codec;
  std::string stored(block.size() + 100, '?');
  stored.resize(codec.encode(span_of(block), width, span_of(stored)).value());
  std::string decoded(block.size(), '?');
  codec.decode(span_of(stored), span_of(decoded));
  REQUIRE(same(decoded, block));
  return stored;
}

double tiered_share(const std::string& block, unsigned width) {
  return static_cast<double>(through_tiers(block, width).size()) /
         static_cast<double>(block.size());
}

std::string negated(std::string block, unsigned width) {
  for (std::size_t top = width - 1; top < block.size(); top += width) block[top] ^= '\x80';
  return block;
}

TEST_CASE("the tiered code is near the entropy, and drops constant signs and bytes", "[codec]") {
  constexpr std::size_t size = 1 << 20;
  CHECK(tiered_share(normal_weights(size, 2), 2) < 0.68);
  CHECK(tiered_share(normal_weights(size, 4), 4) < 0.84);
  const std::string positive = normal_weights(size, 4, 0x7FFFFFFF);
  CHECK(tiered_share(positive, 4) < 0.81);
  CHECK(tiered_share(negated(positive, 4), 4) < 0.81);
  CHECK(tiered_share(normal_weights(size, 4, 0xFFFF0000), 4) < 0.345);
  CHECK(tiered_share(random_bytes(size, 1), 2) < 1.0001);
}

// The checksums hold x86 and Arm to each other. A change to the encoder's choices may change
// them.
TEST_CASE("every processor stores the same tiered bytes", "[codec]") {
  std::mt19937 generator(1);
  std::string block;
  while (block.size() < 300'000) {
    const auto bits = static_cast<std::uint32_t>(generator());
    const auto exponent =
        static_cast<std::uint32_t>(122 - std::countr_zero(generator() | 1U << 20U));
    append_element(block, (bits & 0x807F) | exponent << 7U, 2);
  }
  const auto sum = [&](unsigned width) {
    const std::string stored = through_tiers(block, width);
    CHECK(stored.size() < block.size() / 10 * 9);
    return format::checksum(std::as_bytes(std::span(stored))).low;
  };
  CHECK(sum(2) == 0x5BBC0C2CCEAB2700U);
  CHECK(sum(4) == 0xE921852E81796C26U);
}

TEST_CASE("exponents that are spread too wide for tiers are still near the entropy", "[codec]") {
  std::string block = random_bytes(GENERATE(70'000U, 262'144U), 3);
  for (std::size_t i = 1; i < block.size(); i += 2) block[i] &= 0x0F; // 32 exponents, and no sign
  std::string stored(block.size(), '\0');
  std::string decoded(block.size(), '\0');
  format::TieredCodec codec;
  stored.resize(codec.encode(span_of(block), 2, span_of(stored)).value());
  CHECK(stored.size() < block.size() * 122 / 160);
  codec.decode(span_of(stored), span_of(decoded));
  CHECK(same(decoded, block));
}

TEST_CASE("every 16-bit pattern survives among weights, wherever the samples fall", "[codec]") {
  const unsigned width = GENERATE(2U, 4U);
  std::string block = normal_weights(std::size_t{0x10000} * 16 * width, width);
  for (std::uint32_t top = 0; top < 0x10000; ++top) {
    const std::size_t at = (std::size_t{top} * 16 + top % 16 + 1) * width - 2;
    block[at] = static_cast<char>(top);
    block[at + 1] = static_cast<char>(top >> 8U);
  }
  CHECK(tiered_share(block, width) < 0.92);
}

TEST_CASE("one value that the samples miss is not taken for constant", "[codec]") {
  const std::string positive = normal_weights(1403 * 2, 2, 0x7FFFFFFF);
  for (std::string block : {positive, negated(positive, 2), std::string(positive.size(), 'x')}) {
    for (std::size_t top = 1; top < block.size(); top += 2 * sweep_stride()) {
      block[top] ^= '\x80';
      through_tiers(block, 2);
      block[top] ^= '\x80';
    }
  }
}

TEST_CASE("tiered blocks of every small size, and at the edges of slabs, survive", "[codec]") {
  const unsigned width = GENERATE(2U, 4U);
  const std::string weights = normal_weights(300'000, width, GENERATE(~0U, 0x7FFFFFFFU));
  for (std::size_t size = 0; size < 1100; ++size) through_tiers(weights.substr(0, size), width);
  for (const std::size_t edge : {32'768 * width, 2 * 32'768 * width}) {
    for (std::size_t size = edge - 5; size <= edge + 5; ++size) {
      through_tiers(weights.substr(0, size), width);
    }
  }
}

TEST_CASE("a tiered block needs exactly its size of room", "[codec]") {
  std::string block = normal_weights(70'001, 2);
  const std::string stored = through_tiers(block, 2);
  std::string room(stored.size(), '?');
  CHECK(format::TieredCodec().encode(span_of(block), 2, span_of(room)) == stored.size());
  CHECK(same(room, stored));
  for (const std::size_t size : {std::size_t{0}, std::size_t{1}, page, stored.size() - 1}) {
    std::vector<std::byte> less(size);
    CHECK_FALSE(format::TieredCodec().encode(span_of(block), 2, less));
  }
}

TEST_CASE("a changed tiered block is damage, or decodes within its bounds", "[codec]") {
  const std::string stored = through_tiers(normal_weights(3001, 2, 0x7FFFFFFF), 2);
  format::TieredCodec codec(each_instruction_set());
  std::vector<std::byte> out(3001);
  const auto is_refused = [&](std::string block) {
    try {
      codec.decode(span_of(block), out);
      return false;
    } catch (const Error& error) {
      return error.kind() == ErrorKind::damaged;
    }
  };
  CHECK(is_refused(stored + "x"));
  CHECK(is_refused('\1' + stored.substr(1)));
  std::size_t refused = 0;
  for (std::size_t at = 0; at < stored.size(); ++at) {
    REQUIRE(is_refused(stored.substr(0, at)));
    refused += is_refused(std::string(stored).replace(at, 1, 1, '\0')) ? 1 : 0;
  }
  CHECK(refused > 300); // zeroing a byte of codes passes on more values than the count says
}

TEST_CASE("fast encoding leaves zeros, sparse data and other dtypes to zstd", "[codec]") {
  const auto codec_of = [](std::string block, DType dtype) {
    std::string stored(block.size(), '?');
    format::Encoder encoder(format::Encoder::Effort::fast);
    return encoder.encode(span_of(block), dtype, span_of(stored)).value().codec;
  };
  const std::string weights = normal_weights(16 * page, 2);
  CHECK(codec_of(weights, DType::bf16) == format::Codec::tiered);
  CHECK(codec_of(weights, DType::f16) == format::Codec::planes);
  CHECK(codec_of(weights + std::string(8 * page, '\0'), DType::bf16) == format::Codec::planes);
}

} // namespace
} // namespace dscheckpoint::testing
