// The byte-plane codec, and when `automatic` uses it.
#include "format/codec/codec.hpp"
#include "support/watched_os.hpp"
#include "unit/common.hpp"
#include "unit/weights.hpp"

#include <array>
#include <thread>

namespace dscheckpoint::testing {
namespace {

constexpr std::size_t slab_size = 262'144;

// Returns the block as its planes are stored, having checked that this decodes to the block.
std::string through_planes(std::string block, DType dtype,
                           format::Encoder::Effort effort = format::Encoder::Effort::small) {
  std::string stored(block.size() + 100, '?'); // room for planes that do not shrink
  const auto encoded = format::Encoder(effort).encode(span_of(block), dtype, span_of(stored));
  const format::Codec codec = encoded.value().codec;
  REQUIRE((codec == format::Codec::planes ||
           (codec == format::Codec::tiered && effort == format::Encoder::Effort::fast)));
  stored.resize(encoded.value().size_bytes);
  std::string decoded(block.size(), '?');
  format::Decoder().decode(codec, span_of(stored), span_of(decoded));
  REQUIRE(same(decoded, block));
  return stored;
}

double coded_share(const std::string& block, DType dtype) {
  return static_cast<double>(through_planes(block, dtype).size()) /
         static_cast<double>(block.size());
}

SaveResult save_behind(Pace pace, Compression compression, DType dtype = DType::f16,
                       bool delayed = false) {
  const Scratch scratch;
  Model model;
  model.add("w", dtype, {128 * page}, normal_weights(256 * page, 2));
  const auto os = std::make_shared<WatchedOs>();
  os->pace = pace;
  os->hook = [&](const Event& event) {
    if (delayed && event.call == Call::write)
      std::this_thread::sleep_for(std::chrono::milliseconds(25));
    return Fate{};
  };
  const IoOptions io{.block_size_bytes = 8 * page, .queue_depth = 4, .threads = 1, .os = os};
  SaveResult result = save(model.contents, scratch / "c", {.io = io, .compression = compression});
  check_holds(scratch / "c", model);
  return result;
}

} // namespace

TEST_CASE("every bit pattern of the small floats survives, NaN payloads too", "[codec]") {
  using enum DType;
  const auto effort = GENERATE(format::Encoder::Effort::fast, format::Encoder::Effort::small);
  for (const DType dtype :
       {f8_e5m2, f8_e4m3, f8_e8m0, f8_e4m3fnuz, f8_e5m2fnuz, f16, bf16, c32, f32, c64}) {
    INFO(to_string(dtype));
    const std::size_t width = element_bits(dtype) / (dtype == c32 || dtype == c64 ? 16 : 8);
    std::string bare;
    std::string sparse; // among zeros, so that the planes are compressed and not just copied
    for (std::uint32_t top = 0; top < (width == 1 ? 0x100U : 0x10000U); ++top) {
      const std::uint32_t value = width == 4 ? top << 16 | (top * 40'503 & 0xFFFFU) : top;
      append_element(bare, value, width);
      append_element(sparse, value, width);
      sparse.append(3 * width, '\0');
    }
    through_planes(bare, dtype, effort);
    CHECK(through_planes(sparse, dtype, effort).size() < sparse.size());
  }
}

TEST_CASE("blocks of odd sizes, and at the edges of slabs, survive", "[codec]") {
  const DType dtype = GENERATE(DType::f8_e4m3, DType::bf16, DType::f32);
  const std::string weights = normal_weights(2 * slab_size + 5, element_bits(dtype) / 8);
  for (const std::size_t edge : {std::size_t{5}, std::size_t{128}, slab_size, 2 * slab_size}) {
    for (std::size_t size = edge - 4; size <= edge + 5; ++size) {
      INFO(size);
      through_planes(weights.substr(0, size), dtype);
    }
  }
}

TEST_CASE("weights shrink to near their entropy, and sparse or widened ones far more", "[codec]") {
  // A normal value has about 2.55 bits of entropy in its exponent, and the other bits are noise.
  CHECK(coded_share(normal_weights(4 * slab_size, 2), DType::bf16) < 0.675);
  CHECK(coded_share(normal_weights(4 * slab_size, 4), DType::f32) < 0.84);
  CHECK(coded_share(normal_weights(4 * slab_size, 4, 0xFFFF0000), DType::f32) < 0.34);
  CHECK(coded_share(std::string(4 * slab_size, '\0'), DType::f32) < 0.001);
  std::string sparse = normal_weights(4 * slab_size, 4);
  const std::string choices = random_bytes(sparse.size() / 4, 1);
  for (std::size_t i = 0; i < choices.size(); ++i) {
    if ((choices[i] & 31) != 0) sparse.replace(4 * i, 4, 4, '\0');
  }
  CHECK(coded_share(sparse, DType::f32) < 0.15);
}

TEST_CASE("a block that does not fit is not encoded", "[codec]") {
  std::string noise = random_bytes(3 * page, 1);
  for (const std::size_t room : {std::size_t{0}, std::size_t{1}, std::size_t{4}, 2 * page}) {
    std::vector<std::byte> out(room);
    CHECK_FALSE(format::Encoder().encode(span_of(noise), DType::bf16, out));
  }
}

TEST_CASE("the planes are laid out as the format says", "[codec]") {
  // 1.0 and -2.5 in bf16, and a byte left over. Their exponents are 127 and 128.
  CHECK(through_planes("\x80\x3f\x20\xc0z", DType::bf16) ==
        std::string("\2\2\0\0\0\x00\x41\2\0\0\0\x7f\x80z", 14));
}

TEST_CASE("a coded block that is cut short, extended or of no known width is damage", "[codec]") {
  const std::string stored = through_planes(normal_weights(1001, 2), DType::bf16);
  std::vector<std::string> bad{stored + "x", '\0' + stored.substr(1), '\3' + stored.substr(1)};
  for (std::size_t size = 0; size < stored.size(); ++size) bad.push_back(stored.substr(0, size));
  format::Decoder decoder;
  std::vector<std::byte> out(1001);
  for (std::string& block : bad) {
    REQUIRE(error_of([&] { decoder.decode(format::Codec::planes, span_of(block), out); }).kind() ==
            ErrorKind::damaged);
  }
}

TEST_CASE("automatic always uses the tiered code, and zstd only behind slow storage", "[codec]") {
  const std::uint64_t raw = save_behind(Pace::slow, Compression::none).stored_bytes;
  CHECK(save_behind(Pace::slow, Compression::automatic, DType::f16, true).stored_bytes <
        raw * 9 / 10);
  CHECK(save_behind(Pace::instant, Compression::automatic, DType::bf16).stored_bytes <
        raw * 8 / 10);
  CHECK(save_behind(Pace::instant, Compression::zstd).stored_bytes < raw * 8 / 10);
}

TEST_CASE("automatic leaves other floats raw while storage keeps up", "[codec]") {
  const Scratch scratch;
  Model model;
  model.add("w", DType::f16, {4 * page}, normal_weights(8 * page, 2)); // too little for a backlog
  CHECK(save(model.contents, scratch / "c").stored_bytes > 10 * page);
}

} // namespace dscheckpoint::testing
