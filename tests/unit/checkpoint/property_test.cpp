// Seeded round trips over dtypes, shapes, pieces, block and shard sizes, and engine settings.
#include "unit/common.hpp"

#include <random>

namespace dscheckpoint::testing {
namespace {

// Uses only the generator's raw output, so a seed means the same with every standard library.
class Dice {
public:
  explicit Dice(std::uint64_t seed) : generator_(seed) {}

  std::uint64_t below(std::uint64_t bound) { return generator_() % bound; }
  bool toss() { return below(2) == 0; }

  Shape shape() {
    Shape out(below(5));
    const std::uint64_t longest = out.size() < 2 ? 9000 : out.size() == 2 ? 90 : 12;
    for (std::uint64_t& size : out) size = below(longest);
    return out;
  }

  Box box_within(const Shape& shape) {
    Box box;
    for (const std::uint64_t size : shape) {
      box.start.push_back(below(size / 2 + 1));
      box.shape.push_back(size - box.start.back() - below((size - box.start.back()) / 2 + 1));
    }
    return box;
  }

  std::vector<Box> tiling(const Shape& shape) {
    std::vector<Box> boxes{{Shape(shape.size(), 0), shape}};
    for (std::uint64_t cuts = shape.empty() ? 0 : below(7); cuts > 0; --cuts) {
      Box& first = boxes[below(boxes.size())];
      const std::size_t axis = below(shape.size());
      Box second = first;
      first.shape[axis] = below(first.shape[axis] + 1);
      second.start[axis] += first.shape[axis];
      second.shape[axis] -= first.shape[axis];
      boxes.insert(boxes.begin() + static_cast<std::ptrdiff_t>(below(boxes.size())), second);
    }
    return boxes;
  }

  IoOptions io() {
    return {.backend = toss() ? Backend::automatic : Backend::threads,
            .block_size_bytes = page * (1 + below(6)),
            .queue_depth = static_cast<unsigned>(below(9)),
            .threads = static_cast<unsigned>(below(4)),
            .direct_io = toss(),
            .batch_submit = toss(),
            .overlap = toss()};
  }

private:
  std::mt19937_64 generator_;
};

void add_random_tensor(Model& model, const std::string& name, Dice& dice) {
  const DType dtype = all_dtypes()[dice.below(all_dtypes().size())];
  const unsigned bits = element_bits(dtype);
  Shape shape = dice.shape();
  if (bits < 8) shape.push_back(4);
  std::uint64_t size = bits;
  for (const std::uint64_t length : shape) size *= length;
  const auto make = dice.toss() ? random_bytes : compressible_bytes;
  const std::string bytes = make(size / 8, dice.below(UINT64_MAX));
  if (bits < 8 || dice.toss()) return model.add(name, dtype, shape, bytes);
  model.add_pieces(name, dtype, shape, bits / 8, bytes, dice.tiling(shape));
}

} // namespace

TEST_CASE("random checkpoints come back whole and in slices", "[property][concurrent]") {
  for (std::uint64_t seed = 0; seed < 120; seed += sweep_stride()) {
    CAPTURE(seed);
    Dice dice(seed);
    Model model;
    for (std::uint64_t count = dice.below(10); count > 0; --count) {
      add_random_tensor(model, "tensor" + std::to_string(count), dice);
    }
    const Scratch scratch;
    const SaveOptions options{.io = dice.io(),
                              .verify = dice.toss(),
                              .compression = static_cast<Compression>(dice.below(3)),
                              .shard_size_bytes = 6 * page + dice.below(40 * page)};
    save(model.contents, scratch.path(), options);
    check_holds(scratch.path(), model, dice.io());

    const Reader reader(scratch.path(), dice.io());
    for (const TensorData& saved : model.contents.tensors) {
      CAPTURE(saved.name);
      REQUIRE(reader.tensor(saved.name).dtype == saved.dtype);
      REQUIRE(reader.tensor(saved.name).shape == saved.shape);
      const unsigned width = element_bits(saved.dtype) / 8;
      if (width == 0) continue;
      const Box slice = dice.box_within(saved.shape);
      const std::string expected =
          cut_box(model.expected.at(saved.name), saved.shape, width, slice);
      CAPTURE(slice.start, slice.shape);
      REQUIRE(same(load_tensor(reader, saved.name, expected.size(), slice), expected));
    }
  }
}

} // namespace dscheckpoint::testing
