// Parts of tensors: slices, pieces and strided views.
#include "unit/common.hpp"

#include <array>

namespace dscheckpoint::testing {
namespace {

std::vector<Box> every_box(const Shape& shape) {
  std::vector<Box> boxes{{}};
  for (const std::uint64_t length : shape) {
    std::vector<Box> longer;
    for (const Box& box : boxes) {
      for (std::uint64_t start = 0; start <= length; ++start) {
        for (std::uint64_t size = 0; start + size <= length; ++size) {
          longer.push_back(box);
          longer.back().start.push_back(start);
          longer.back().shape.push_back(size);
        }
      }
    }
    boxes = std::move(longer);
  }
  return boxes;
}

std::string saved_view(const Data& data, const Shape& shape) {
  const Scratch scratch;
  save({.tensors = {{"view", DType::u8, shape, data}}}, scratch.path(), small_blocks());
  return load_tensor(Reader(scratch.path()), "view", data.size_bytes());
}

} // namespace

TEST_CASE("every slice of a tensor is right, however it was cut into pieces", "[slice]") {
  using Boxes = std::vector<Box>;
  const Shape shape{3, 3, 2};
  const Boxes pieces =
      GENERATE(Boxes{{{0, 0, 0}, {3, 3, 2}}}, Boxes{{{0, 0, 1}, {3, 3, 1}}, {{0, 0, 0}, {3, 3, 1}}},
               // A pinwheel: no straight cut separates these five.
               Boxes{{{0, 0, 0}, {1, 2, 2}},
                     {{0, 2, 0}, {2, 1, 2}},
                     {{2, 1, 0}, {1, 2, 2}},
                     {{1, 0, 0}, {2, 1, 2}},
                     {{1, 1, 0}, {1, 1, 2}}});
  const Scratch scratch;
  Model model;
  const std::string whole = random_bytes(72, 1);
  model.add_pieces("tensor", DType::f32, shape, 4, whole, pieces);
  save(model.contents, scratch.path());

  const Boxes slices = every_box(shape);
  std::deque<std::string> loaded;
  std::vector<TensorRead> requests;
  for (const Box& slice : slices) {
    std::string& target = loaded.emplace_back(cut_box(whole, shape, 4, slice).size(), '?');
    requests.push_back({"tensor", {target.data(), target.size()}, slice});
  }
  Reader(scratch.path()).read(requests);
  for (std::size_t i = 0; i < slices.size(); ++i) {
    CAPTURE(slices[i].start, slices[i].shape);
    REQUIRE(same(loaded[i], cut_box(whole, shape, 4, slices[i])));
  }
}

TEST_CASE("five rows in four pieces, one of them empty, load as any split", "[slice]") {
  const Scratch scratch;
  Model model;
  model.add_pieces("rows", DType::u8, {5, 2}, 1, "aAbBcCdDeE",
                   {{{0, 0}, {2, 2}}, {{2, 0}, {2, 2}}, {{4, 0}, {1, 2}}, {{5, 0}, {0, 2}}});
  save(model.contents, scratch.path());
  check_holds(scratch.path(), model);
  const Reader reader(scratch.path());
  CHECK(load_tensor(reader, "rows", 8, Box{{1, 0}, {4, 2}}) == "bBcCdDeE");
  CHECK(load_tensor(reader, "rows", 5, Box{{0, 1}, {5, 1}}) == "ABCDE");
}

TEST_CASE("pieces that do not tile their tensor exactly are refused", "[slice]") {
  const std::map<std::string, std::vector<Box>> cases{
      {"a gap", {{{0, 0}, {1, 4}}, {{2, 0}, {2, 4}}}},
      {"an overlap", {{{0, 0}, {3, 4}}, {{2, 0}, {2, 4}}}},
      {"an overlap as large as the gap", {{{0, 0}, {2, 4}}, {{0, 0}, {4, 2}}}},
      {"one piece twice", {{{0, 0}, {2, 4}}, {{0, 0}, {2, 4}}}},
      {"past the edge", {{{0, 0}, {2, 4}}, {{3, 0}, {2, 4}}}},
      {"a start that wraps", {{{0, 0}, {2, 4}}, {{UINT64_MAX, 0}, {2, 4}}}},
      {"the wrong rank", {{{0}, {4, 4}}}}};
  const Scratch scratch;
  const std::string bytes(16, 'x');
  for (const auto& entry : cases) {
    INFO(entry.first);
    Contents contents;
    for (const Box& box : entry.second) {
      const Data data{bytes.data(), box.shape[0] * box.shape[1]};
      contents.tensors.push_back({"grid", DType::u8, {4, 4}, data, box});
    }
    const Error error = error_of([&] { save(contents, scratch.path()); });
    CHECK(error.kind() == ErrorKind::usage);
    CHECK(mentions(error, "grid"));
  }
  const Data half{bytes.data(), 8};
  const Contents disagreeing{.tensors = {{"grid", DType::u8, {4, 4}, half, Box{{0, 0}, {2, 4}}},
                                         {"grid", DType::i8, {4, 4}, half, Box{{2, 0}, {2, 4}}}}};
  CHECK(error_of([&] { save(disagreeing, scratch.path()); }).kind() == ErrorKind::usage);
}

TEST_CASE("a slice of a sub-byte tensor must fall on whole bytes", "[slice]") {
  const Scratch scratch;
  Model model;
  model.add("four", DType::f4, {3, 4}, "abcdef");
  model.add("six", DType::f6_e2m3, {2, 8}, "abcdefghijkl");
  save(model.contents, scratch.path());
  const Reader reader(scratch.path());
  CHECK(load_tensor(reader, "four", 4, Box{{1, 0}, {2, 4}}) == "cdef");
  CHECK(load_tensor(reader, "four", 3, Box{{0, 2}, {3, 2}}) == "bdf");
  CHECK(load_tensor(reader, "six", 6, Box{{0, 4}, {2, 4}}) == "defjkl");
  CHECK(error_of([&] {
          load_tensor(reader, "four", 1, Box{{0, 1}, {1, 2}});
        }).kind() == ErrorKind::usage);
  CHECK(error_of([&] {
          load_tensor(reader, "four", 1, Box{{0, 0}, {2, 1}});
        }).kind() == ErrorKind::usage);
}

TEST_CASE("one wrong request stops a read before any target is touched", "[slice]") {
  const Scratch scratch;
  Model model;
  model.add("tensor", DType::u8, {2, 2}, "abcd");
  save(model.contents, scratch.path());
  const Reader reader(scratch.path());
  CHECK(reader.find("absent") == nullptr);
  std::string memory(8, '?');
  for (const TensorRead& wrong :
       std::vector<TensorRead>{{"absent", {&memory[4], 4}},
                               {"tensor", {&memory[4], 3}},
                               {"tensor", {&memory[4], 4}, Box{{0, 0}, {1, 2}}},
                               {"tensor", {&memory[4], 4}, Box{{1, 0}, {2, 2}}},
                               {"tensor", {&memory[4], 4}, Box{{UINT64_MAX, 0}, {2, 2}}},
                               {"tensor", {&memory[4], 4}, Box{{0}, {4}}}}) {
    const std::array requests{TensorRead{"tensor", {memory.data(), 4}}, wrong};
    const Error error = error_of([&] { reader.read(requests); });
    CHECK(error.kind() == ErrorKind::usage);
    CHECK(mentions(error, wrong.name));
    CHECK(memory == "????????");
  }
}

TEST_CASE("a read moves only the blocks that it needs, each once", "[slice]") {
  constexpr std::size_t block = 16 * page;
  constexpr std::size_t table_allowance = block / 2;
  const Scratch scratch;
  Model model;
  model.add("rows", DType::u8, {32, block}, random_bytes(32 * block, 1));
  for (std::uint64_t i = 0; i < 50; ++i) model.add_bytes(std::to_string(i), 100, i);
  save(model.contents, scratch.path(),
       {.io = {.block_size_bytes = block}, .compression = Compression::none});
  std::string memory(32 * block, '?');
  const auto bytes_read = [&](const std::vector<TensorRead>& requests) {
    const Reader reader(scratch.path());
    const std::uint64_t opening = reader.statistics().bytes_read;
    CHECK(opening <= fs::file_size(scratch / "manifest.json") + 64); // its start tells the format
    reader.read(requests);
    return reader.statistics().bytes_read - opening;
  };
  CHECK(bytes_read({}) == 0);
  CHECK(bytes_read({{"rows", {memory.data(), 32 * block}}}) >= 32 * block);
  CHECK(bytes_read({{"rows", {memory.data(), 2 * block}, Box{{7, 0}, {2, block}}}}) <
        2 * block + table_allowance);
  std::vector<TensorRead> small;
  for (std::size_t i = 0; i < 50; ++i)
    small.push_back({std::to_string(i), {&memory[100 * i], 100}});
  CHECK(bytes_read(small) < table_allowance);
}

TEST_CASE("transposed, reversed and broadcast views are saved by value", "[slice]") {
  const char* rows = "abcdef"; // two rows of three
  CHECK(saved_view(Data::strided(rows, 1, {3, 2}, {1, 3}), {3, 2}) == "adbecf");
  CHECK(saved_view(Data::strided(rows + 5, 1, {2, 3}, {-3, -1}), {2, 3}) == "fedcba");
  CHECK(saved_view(Data::strided(rows, 1, {2, 3}, {0, 1}), {2, 3}) == "abcabc");
  CHECK(saved_view(Data::strided(rows, 1, {2, 3}, {3, 0}), {2, 3}) == "aaaddd");
  CHECK(saved_view(Data::strided(rows + 4, 2, {3}, {-2}), {6}) == "efcdab");
  CHECK(saved_view(Data::strided(rows + 1, 1, {}, {}), {}) == "b");
  CHECK(saved_view(Data::strided(rows, 1, {2, 0}, {3, 1}), {2, 0}).empty());
  CHECK(error_of([&] { Data::strided(rows, 1, {2, 3}, {1}); }).kind() == ErrorKind::usage);
}

TEST_CASE("a strided view whose elements straddle blocks comes back", "[slice][concurrent]") {
  constexpr std::int64_t rows = 70;
  constexpr std::int64_t columns = 130;
  const std::int64_t width = GENERATE(1, 2, 3, 4, 8, 16);
  const std::string source = random_bytes(rows * columns * width, 2);
  std::string transposed;
  for (std::int64_t column = 0; column < columns; ++column) {
    for (std::int64_t row = 0; row < rows; ++row) {
      transposed.append(source, (row * columns + column) * width, width);
    }
  }
  const Shape shape{columns, rows};
  const std::vector<std::int64_t> strides{width, columns * width};
  const Scratch scratch;
  const Data view = Data::strided(source.data(), width, shape, strides);
  save({.tensors = {{"shift", DType::u8, {1}, {"x", 1}},
                    {"view", DType::u8, {source.size()}, view}}},
       scratch.path(), small_blocks());
  const Reader reader(scratch.path());
  CHECK(same(load_tensor(reader, "view", source.size()), transposed));

  std::string restored(source.size(), '?');
  const TensorRead request{"view", Target::strided(restored.data(), width, shape, strides)};
  reader.read({&request, 1});
  CHECK(same(restored, source));
}

TEST_CASE("a strided target leaves the gaps between its elements alone", "[slice]") {
  const Scratch scratch;
  Model model;
  model.add("tensor", DType::u8, {2, 3}, "abcdef");
  save(model.contents, scratch.path());
  std::string memory(10, '.');
  const TensorRead request{"tensor", Target::strided(&memory[6], 1, {2, 2}, {-5, 2}),
                           Box{{0, 1}, {2, 2}}};
  Reader(scratch.path()).read({&request, 1});
  CHECK(memory == ".e.f..b.c.");
}

} // namespace dscheckpoint::testing
