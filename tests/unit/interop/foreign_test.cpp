// The readers behind a conversion, at the offsets and in the orders that real files seldom reach.
#include "interop/import/array_view.hpp"
#include "interop/zip/archive.hpp"
#include "support/catch.hpp"
#include "support/foreign_files.hpp"
#include "support/scratch.hpp"

#include <random>
#include <thread>

namespace dscheckpoint::testing {
namespace {

using interop::Region;

std::string element_by_element(const std::string& storage, const interop::ArrayView& view) {
  std::string out;
  for (std::uint64_t index = 0; index < byte_size(DType::u8, view.shape); ++index) {
    std::uint64_t place = view.offset;
    std::uint64_t rest = index;
    for (std::size_t axis = view.shape.size(); axis-- > 0; rest /= view.shape[axis]) {
      place += rest % view.shape[axis] * view.strides[axis];
    }
    out += storage.substr(place * view.element_bytes, view.element_bytes);
  }
  return out;
}

// Deflate's stored blocks, which need no compressor.
std::string deflated_plainly(std::string_view rest) {
  std::string out;
  while (!rest.empty()) {
    const std::size_t size = std::min<std::size_t>(rest.size(), 1000);
    out += size == rest.size() ? '\1' : '\0';
    for (const std::size_t length : {size, ~size}) {
      out += {static_cast<char>(length), static_cast<char>(length >> 8)};
    }
    out += rest.substr(0, size);
    rest.remove_prefix(size);
  }
  return out;
}

TEST_CASE("any part of any view has the bytes of its elements, whatever the slab", "[foreign]") {
  const std::string bytes = random_bytes(1 << 20, 1);
  Region storage = Region::holding(bytes);
  std::mt19937_64 random(2);
  const auto one_of = [&](const Shape& choices) { return choices[random() % choices.size()]; };
  for (int trial = 0; trial < 300; ++trial) {
    interop::ArrayView view{.element_bytes = one_of({1, 2, 3, 4, 8}), .offset = random() % 9};
    for (std::uint64_t rank = random() % 5; rank > 0; --rank) {
      view.shape.push_back(1 + random() % 6);
      view.strides.push_back(one_of({0, 1, 1, 2, 6, 36, 5000}));
    }
    const std::string expected = element_by_element(bytes, view);
    storage.deflated = trial % 2 == 0;
    const interop::SlabCache::Settings slabs{one_of({1, 20, 90, 9999}), one_of({1, 50, 99'999})};
    const Region rows = row_major(storage, view, std::make_shared<interop::SlabCache>(slabs));
    INFO(shape_text(view.shape) << " by " << shape_text(view.strides));
    REQUIRE(rows.read_text(0, SIZE_MAX) == expected);
    for (int part = 0; part < 5; ++part) {
      const std::size_t start = random() % expected.size();
      const std::size_t size = random() % 50;
      REQUIRE(rows.read_text(start, size) == expected.substr(start, size));
    }
  }
}

TEST_CASE("numbers are recoded also by a read that cuts them", "[foreign]") {
  const Region swapped =
      interop::recoded(Region::holding("abcdefghABCDEFGH"), {DType::c64, true, true});
  CHECK(swapped.read_text(0, 16) == "dcbahgf\xe5"
                                    "DCBAHGF\xc5");
  CHECK(swapped.read_text(6, 3) == "f\xe5"
                                   "D");
}

TEST_CASE("an archive's CRC holds for reads that overlap, skip and race", "[foreign][concurrent]") {
  const std::string content = random_bytes(200'000, 3);
  const bool deflate = GENERATE(false, true);
  const bool flip = GENERATE(false, true);
  std::string actual = content;
  if (flip) actual[123'456] ^= 1;
  const std::string stored = deflate ? deflated_plainly(actual) : actual;
  zip::Entry entry{.name = "entry",
                   .stored_bytes = stored.size(),
                   .size_bytes = content.size(),
                   .crc = format::crc_share(bytes_of(content), 0),
                   .method = static_cast<std::uint16_t>(deflate ? 8 : 0)};
  std::string file = zip::encode_local_header(entry) + stored;
  file[8] = static_cast<char>(entry.method);
  entry.end_offset = file.size();

  aio::Context context({});
  const auto archive = std::make_shared<interop::Archive>(context, "file", Region::holding(file),
                                                          std::vector{entry}, true);
  std::atomic<unsigned> wrong_count{0};
  const auto read_some = [&](unsigned seed) {
    std::mt19937 random(seed);
    for (int turn = 0; turn < 60; ++turn) {
      const std::size_t start = random() % content.size();
      const std::size_t size = random() % 4000;
      if (archive->region(0).read_text(start, size) != actual.substr(start, size)) ++wrong_count;
    }
  };
  std::thread other(read_some, 4);
  read_some(5);
  other.join();
  CHECK(wrong_count == 0);
  if (flip) {
    CHECK_THROWS_AS(archive->check_unchanged(), Error);
  } else {
    CHECK_NOTHROW(archive->check_unchanged());
  }
}

TEST_CASE("the shares of the standard check string make its published CRC", "[foreign]") {
  CHECK((format::crc_share(bytes_of("1234"), 5) ^ format::crc_share(bytes_of("56789"), 0)) ==
        0xCBF43926);
}

} // namespace
} // namespace dscheckpoint::testing
