// Reader::stream(), and a Reader's reading ahead.
#include "unit/common.hpp"

namespace dscheckpoint::testing {
namespace {

constexpr std::size_t streamed_count = 12;
constexpr std::size_t streamed_bytes = 800'000; // a few tensors fill the first batch

Model streamed_model() {
  Model model;
  for (std::size_t i = 0; i < streamed_count; ++i) {
    model.add_bytes(std::string(1, static_cast<char>('z' - i)), streamed_bytes, i);
  }
  return model;
}

std::string text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

} // namespace

TEST_CASE("a stream delivers the chosen tensors and slices in order", "[stream][concurrent]") {
  const Scratch scratch;
  const Model model = streamed_model();
  save(model.contents, scratch.path());
  const Reader reader(scratch.path());
  TensorStream stream = reader.stream({.only = {"[p-y]"}, .slices = {{"x", {{10}, {20}}}}});
  std::string names;
  while (const std::optional<StreamedTensor> each = stream.next()) {
    const std::string& name = each->tensor->name;
    const std::string& whole = model.expected.at(name);
    CHECK(same(text_of(each->bytes), name == "x" ? whole.substr(10, 20) : whole));
    CHECK(each->shape == Shape{each->bytes.size()});
    names += name;
  }
  CHECK(names == "yxwvutsrqp");
  CHECK(!stream.next());
}

TEST_CASE("a stream refuses what it cannot choose", "[stream]") {
  const Scratch scratch;
  save({.tensors = {{"a", DType::u8, {3}, {"abc", 3}}}}, scratch.path());
  const Reader reader(scratch.path());
  const auto refusal = [&](const StreamOptions& options) {
    return error_of([&] { static_cast<void>(reader.stream(options)); });
  };
  CHECK(mentions(refusal({.only = {"b"}}), "matches no tensor"));
  CHECK(mentions(refusal({.slices = {{"b", {{0}, {1}}}}}), "is not streamed"));
  CHECK(refusal({.slices = {{"a", {{2}, {2}}}}}).kind() == ErrorKind::usage);
}

TEST_CASE("a stream that has failed goes on failing", "[stream][concurrent]") {
  const Scratch scratch;
  save(streamed_model().contents, scratch.path());
  const Reader reader(scratch.path());
  fs::remove(scratch.path() / reader.manifest().shards.front().name);
  TensorStream stream = reader.stream();
  const auto read_all = [&] {
    while (stream.next()) {}
  };
  CHECK(mentions(error_of(read_all), "is missing"));
  CHECK(mentions(error_of(read_all), "is missing"));
}

TEST_CASE("a Reader may be released or destroyed while it reads ahead", "[stream][concurrent]") {
  const Scratch scratch;
  const Model model = streamed_model();
  save(model.contents, scratch.path());
  IoOptions io;
  io.read_ahead = GENERATE(true, false);
  const Reader reader(scratch.path(), io);
  for (std::size_t i = 0; i < streamed_count - 2; ++i) {
    const std::string& name = reader.manifest().tensors[i].name;
    CHECK(same(load_tensor(reader, name, streamed_bytes), model.expected.at(name)));
    if (i != 3) continue;
    reader.release();
    // The fourth call starts the reading ahead, and waits for a batch of three tensors.
    CHECK((reader.statistics().bytes_read > 5 * streamed_bytes) == io.read_ahead);
  }
}

} // namespace dscheckpoint::testing
