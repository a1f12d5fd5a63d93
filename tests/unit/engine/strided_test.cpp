// Strided views, against a copy that works out the address of each element by itself.
#include "unit/common.hpp"

#include <algorithm>
#include <numeric>
#include <random>

namespace dscheckpoint::testing {
namespace {

struct RandomView {
  RandomView(std::mt19937_64& random, std::size_t element_bytes) : width(element_bytes) {
    const std::array<std::uint64_t, 8> lengths{1, 2, 3, 9, 16, 17, 67, 300};
    for (std::uint64_t count = 1; shape.size() < 5 && count < 200;) {
      count *= shape.emplace_back(lengths.at(random() % lengths.size()));
    }
    std::vector<std::size_t> order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    strides.resize(shape.size());
    for (const std::size_t axis : order) {
      const std::uint64_t step = span_bytes + (random() % 8 == 0 ? 3 : 0); // with a gap
      const bool is_reversed = random() % 8 == 0;
      strides[axis] = static_cast<std::int64_t>(step) * (is_reversed ? -1 : 1);
      if (is_reversed) first += step * (shape[axis] - 1);
      span_bytes = step * shape[axis];
    }
  }

  [[nodiscard]] std::size_t address_of(std::uint64_t byte) const {
    std::uint64_t address = first + byte % width;
    std::uint64_t element = byte / width;
    for (std::size_t axis = shape.size(); axis-- > 0; element /= shape[axis]) {
      address += element % shape[axis] * static_cast<std::uint64_t>(strides[axis]);
    }
    return address;
  }

  std::size_t width;
  Shape shape;
  std::vector<std::int64_t> strides;
  std::uint64_t first = 0;
  std::uint64_t span_bytes = width;
};

TEST_CASE("Any range of a strided view is read and written in row-major order", "[strided]") {
  const std::size_t width = GENERATE(1U, 2U, 3U, 4U, 8U, 16U);
  std::mt19937_64 random(width);
  for (unsigned round = 0; round < 60; ++round) {
    const RandomView view(random, width);
    const std::string memory = random_bytes(view.span_bytes, round);
    const Data data = Data::strided(&memory[view.first], width, view.shape, view.strides);
    const std::uint64_t offset = round % 2 == 0 ? 0 : random() % data.size_bytes();
    const std::uint64_t rest = data.size_bytes() - offset;
    std::string expected(round % 4 == 0 ? rest : 1 + random() % rest, '\0');
    std::string expected_target(memory.size(), 'x');
    for (std::size_t i = 0; i < expected.size(); ++i) {
      const std::size_t address = view.address_of(offset + i);
      expected[i] = expected_target[address] = memory[address];
    }
    INFO("round " << round);

    std::string found(expected.size(), '\0');
    data.read(offset, span_of(found));
    CHECK(same(found, expected));

    std::string target(memory.size(), 'x');
    Target::strided(&target[view.first], width, view.shape, view.strides)
        .write(offset, span_of(expected));
    CHECK(same(target, expected_target));
  }
}

TEST_CASE("Transposed planes are copied whole at the edges of tiles and blocks", "[strided]") {
  const std::size_t width = GENERATE(1U, 2U, 4U, 8U);
  const auto [rows, columns] = GENERATE(
      table<std::size_t, std::size_t>({{513, 65}, {65, 257}, {515, 9}, {9, 130}, {64, 64}}));
  // Three planes with a gap after each column, at an odd address.
  const std::size_t column_bytes = (rows + 1) * width;
  const Shape shape{3, rows, columns};
  const std::vector strides{static_cast<std::int64_t>(columns * column_bytes),
                            static_cast<std::int64_t>(width),
                            static_cast<std::int64_t>(column_bytes)};
  std::string bytes = random_bytes(3 * rows * columns * width, 1);
  std::string expected(1 + 3 * columns * column_bytes, 'x');
  for (std::size_t i = 0; i < bytes.size() / width; ++i) {
    const std::size_t column = i / (rows * columns) * columns + i % columns;
    bytes.copy(&expected[1 + column * column_bytes + i / columns % rows * width], width, i * width);
  }
  CAPTURE(width, rows, columns);

  std::string target(expected.size(), 'x');
  Target::strided(&target[1], width, shape, strides).write(0, span_of(bytes));
  CHECK(same(target, expected));

  std::string found(bytes.size(), '?');
  Data::strided(&expected[1], width, shape, strides).read(0, span_of(found));
  CHECK(same(found, bytes));
}

} // namespace
} // namespace dscheckpoint::testing
