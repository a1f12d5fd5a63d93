// What is saved from memory comes back, and what cannot be saved is refused.
#include "unit/common.hpp"

#include <cstring>
#include <future>

namespace dscheckpoint::testing {
namespace {

// Checks that the save is refused as wrong usage, and leaves nothing.
void check_refused(const Contents& contents, const SaveOptions& options = {}) {
  const Scratch scratch;
  const Error error = error_of([&] { save(contents, scratch / "checkpoint", options); });
  INFO(error.what());
  CHECK(error.kind() == ErrorKind::usage);
  CHECK(names_in(scratch.path()).empty());
}

// Bytes that depend on all 64 bits of their offset, so that a wrapped offset shows.
struct OffsetPattern {
  void fill(std::uint64_t offset, std::span<std::byte> out) const {
    while (!out.empty()) {
      const std::uint64_t chunk = offset / period;
      const std::size_t size = std::min<std::uint64_t>(out.size(), period - offset % period);
      std::memcpy(out.data(), &noise[chunk % period + offset % period], size);
      offset += size;
      out = out.subspan(size);
    }
  }

  void compare(std::uint64_t offset, std::span<const std::byte> bytes) {
    std::string expected(bytes.size(), '?');
    fill(offset, span_of(expected));
    if (std::memcmp(expected.data(), bytes.data(), bytes.size()) == 0) matching += bytes.size();
  }

  static constexpr std::uint64_t period = 100'003;
  const std::string noise = random_bytes(2 * period, 1);
  std::uint64_t matching = 0;
};

} // namespace

TEST_CASE("every dtype keeps its name, its width and its bits", "[round trip]") {
  const std::map<std::string, unsigned> widths{
      {"BOOL", 8},    {"F4", 4},          {"F6_E2M3", 6},     {"F6_E3M2", 6}, {"U8", 8},
      {"I8", 8},      {"F8_E5M2", 8},     {"F8_E4M3", 8},     {"I16", 16},    {"U16", 16},
      {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F16", 16},    {"BF16", 16},
      {"I32", 32},    {"U32", 32},        {"F32", 32},        {"C64", 64},    {"F64", 64},
      {"I64", 64},    {"U64", 64},        {"C32", 32},        {"C128", 128}};
  CHECK(all_dtypes().size() == widths.size());
  CHECK_FALSE(parse_dtype("f32"));
  Model model;
  for (const auto& [name, bits] : widths) {
    const DType dtype = parse_dtype(name).value();
    model.add(name, dtype, {8, 1001}, compressible_bytes(std::size_t{1001} * bits, bits));
    model.add(name + " noise", dtype, {8, 1001}, random_bytes(std::size_t{1001} * bits, bits));
  }
  const Scratch scratch;
  const Compression compression =
      GENERATE(Compression::none, Compression::zstd, Compression::automatic);
  save(model.contents, scratch.path(),
       {.io = {.block_size_bytes = 3 * page}, .compression = compression});
  check_holds(scratch.path(), model);
  const Reader reader(scratch.path());
  for (const auto& [name, bits] : widths) {
    const TensorInfo& tensor = reader.tensor(name);
    CHECK(to_string(tensor.dtype) == name);
    CHECK(element_bits(tensor.dtype) == bits);
    CHECK(tensor.shape == Shape{8, 1001});
  }
}

TEST_CASE("scalars and empty tensors keep their shapes", "[round trip]") {
  const Scratch scratch;
  Model model;
  const std::vector<Shape> empty{{0}, {2, 0}, {0, 3, 5}, {1'000'000, 0, 1'000'000}};
  for (std::size_t i = 0; i < empty.size(); ++i) {
    model.add(std::to_string(i), DType::f32, empty[i], "");
  }
  const bool with_data = GENERATE(false, true);
  if (with_data) model.add("scalar", DType::f32, {}, "abcd");
  save(model.contents, scratch.path());
  check_holds(scratch.path(), model);
  const Reader reader(scratch.path());
  for (std::size_t i = 0; i < empty.size(); ++i) {
    CHECK(reader.tensor(std::to_string(i)).shape == empty[i]);
  }
  if (with_data) CHECK(reader.tensor("scalar").shape.empty());
}

TEST_CASE("a checkpoint may hold nothing", "[round trip]") {
  const Scratch scratch;
  CHECK(save({}, scratch.path()).content_bytes == 0);
  check_holds(scratch.path(), {});
}

TEST_CASE("sizes around a block come back from misaligned pointers", "[round trip][concurrent]") {
  constexpr std::size_t block = 2 * page;
  const std::size_t size =
      GENERATE_COPY(0, 1, 511, 4097, block - 1, block, block + 1, 3 * block + 1);
  const Backend backend = GENERATE(Backend::automatic, Backend::threads);
  const Scratch scratch;
  const std::string source = random_bytes(size + 1, size);
  Contents contents;
  contents.tensors.push_back({"bytes", DType::u8, {size}, {source.data() + 1, size}});
  save(contents, scratch.path(), {.io = {.backend = backend, .block_size_bytes = block}});
  std::string loaded(size + 4, '?');
  const std::span inside = span_of(loaded).subspan(3, size);
  Reader(scratch.path(), {.backend = backend}).read_into("bytes", inside);
  CHECK(same(loaded, "???" + source.substr(1) + "?"));
}

TEST_CASE("a tensor may have any UTF-8 name", "[round trip]") {
  const Scratch scratch;
  Model model;
  for (const std::string& name :
       std::vector<std::string>{"",
                                " ",
                                "权重.😀",
                                "é",
                                "e\u0301",
                                "A",
                                "a",
                                "../../up",
                                "/root",
                                "a\\b",
                                "\"quoted\"",
                                "line\nbreak",
                                "\x1b[31m",
                                "\u2028",
                                "\U0010FFFF",
                                std::string{'a', '\0', 'b'},
                                "__metadata__",
                                "manifest.json",
                                "*",
                                std::string(limits::max_name_bytes, 'n')}) {
    model.add_bytes(name, 10, model.expected.size());
  }
  const fs::path path = scratch / u8"模型 é";
  save(model.contents, path);
  check_holds(path, model);
  CHECK(names_in(scratch.path()).size() == 1);
}

TEST_CASE("an alias loads as its target and takes no space", "[round trip]") {
  const Scratch scratch;
  Model model;
  model.add("embed", DType::i16, {50, 1000}, random_bytes(100'000, 1));
  model.contents.aliases.push_back({"head", "embed"});
  model.expected["head"] = model.expected.at("embed");
  const SaveResult result = save(model.contents, scratch.path());
  CHECK(result.content_bytes == 100'000);
  CHECK(result.stored_bytes < 150'000);
  check_holds(scratch.path(), model);
  const Reader reader(scratch.path());
  CHECK(reader.manifest().tensors.at(reader.tensor("head").alias_of.value()).name == "embed");
  CHECK(reader.tensor("head").dtype == DType::i16);
  CHECK(reader.tensor("head").shape == Shape{50, 1000});
  CHECK(load_tensor(reader, "head", 4, Box{{1, 0}, {1, 2}}) ==
        model.expected.at("embed").substr(2000, 4));
}

TEST_CASE("files, folders, metadata and state come back", "[round trip]") {
  const Scratch scratch;
  Model model;
  model.add("first", DType::u8, {3}, "one");
  model.add("second", DType::u8, {3}, "two");
  model.contents.files = {{"sub/model.bin", model.keep("head:"), {"second", "first"}, {{"k", "v"}}},
                          {"empty", {}}};
  model.contents.directories = {"logs/none"};
  model.contents.metadata = {{"", ""}, {"run", "第一\n"}};
  model.contents.state = R"({"step":18446744073709551615,"rate":1.0e-7,"order":[null,-1,{}]})";
  CHECK(save(model.contents, scratch.path()).content_bytes == 11);

  const Reader reader(scratch.path());
  CHECK(load_file(reader, "sub/model.bin", 11) == "head:twoone");
  CHECK(load_file(reader, "empty", 0).empty());
  const Manifest& manifest = reader.manifest();
  CHECK(manifest.files.at(0).metadata == Metadata{{"k", "v"}});
  CHECK(manifest.directories == model.contents.directories);
  CHECK(manifest.metadata == model.contents.metadata);
  CHECK(manifest.state == model.contents.state);
}

TEST_CASE("zstd shrinks what it can and never grows the rest", "[round trip]") {
  const Scratch scratch;
  const auto stored_bytes = [&](const std::string& bytes, Compression compression) {
    Model model;
    model.add("weight", DType::bf16, {bytes.size() / 2}, bytes);
    const SaveResult result =
        save(model.contents, scratch.path(), {.overwrite = true, .compression = compression});
    check_holds(scratch.path(), model);
    return result.stored_bytes;
  };
  const std::string two_bits_a_byte = compressible_bytes(2 << 20, 1);
  CHECK(stored_bytes(two_bits_a_byte, Compression::none) > 2 << 20);
  CHECK(stored_bytes(two_bits_a_byte, Compression::zstd) < 1 << 20);
  CHECK(stored_bytes(random_bytes(2 << 20, 2), Compression::zstd) < (2 << 20) + 4 * page);
}

TEST_CASE("contents that contradict themselves or pass a limit are refused", "[round trip]") {
  const Data byte{"x", 1};
  const TensorData good{"good", DType::u8, {1}, byte};
  const std::map<std::string, Contents> cases{
      {"too few bytes", {.tensors = {{"t", DType::f32, {1}, byte}}}},
      {"too many bytes", {.tensors = {{"t", DType::u8, {0}, byte}}}},
      {"half a byte", {.tensors = {{"t", DType::f4, {1}, byte}}}},
      {"a size that wraps to 0", {.tensors = {{"t", DType::u8, {1ULL << 32, 1ULL << 32}, {}}}}},
      {"too many dimensions",
       {.tensors = {{"t", DType::u8, Shape(limits::max_rank + 1, 1), byte}}}},
      {"a long name", {.tensors = {{std::string(limits::max_name_bytes + 1, 'n'), {}, {0}, {}}}}},
      {"a name that is not UTF-8", {.tensors = {{"\xff", DType::u8, {1}, byte}}}},
      {"a surrogate in a name", {.tensors = {{"\xed\xa0\x80", DType::u8, {1}, byte}}}},
      {"a name twice", {.tensors = {good, good}}},
      {"an alias of nothing", {.aliases = {{"alias", "absent"}}}},
      {"an alias of itself", {.aliases = {{"alias", "alias"}}}},
      {"an alias over a tensor", {.tensors = {good}, .aliases = {{"good", "good"}}}},
      {"a file twice", {.files = {{"a", byte}, {"a", byte}}}},
      {"a file inside a file", {.files = {{"a", byte}, {"a.b", byte}, {"a/b", byte}}}},
      {"a file outside the folder", {.files = {{"../a", byte}}}},
      {"a file of an absent tensor", {.files = {{"a", byte, {"absent"}}}}},
      {"a folder outside the folder", {.directories = {"/a"}}},
      {"metadata that is not UTF-8", {.metadata = {{"key", "\xc3"}}}},
      {"state that is not JSON", {.state = "{"}},
      {"state that breaks out", {.state = "1,\"tensors\":[]"}},
      {"deep state", {.state = std::string(100'000, '[') + std::string(100'000, ']')}}};
  for (const auto& entry : cases) {
    INFO(entry.first);
    check_refused(entry.second);
  }
  check_refused({.tensors = {good}}, {.shard_size_bytes = 0});
  check_refused({.tensors = {good}}, {.io = {.block_size_bytes = 1000}});
}

TEST_CASE("whatever nesting a save accepts, a reader accepts too", "[round trip]") {
  const Scratch scratch;
  std::size_t accepted = 0;
  for (std::size_t depth = limits::max_json_nesting - 4; depth <= limits::max_json_nesting + 1;
       ++depth) {
    const Contents contents{.state = std::string(depth, '[') + std::string(depth, ']')};
    try {
      save(contents, scratch.path(), {.overwrite = true});
    } catch (const Error& error) {
      CHECK(error.kind() == ErrorKind::usage);
      continue;
    }
    ++accepted;
    CHECK(Reader(scratch.path()).manifest().state == contents.state);
  }
  CHECK(accepted > 0);
  CHECK(accepted < 6);
}

TEST_CASE("threads may share a reader", "[round trip][concurrent]") {
  const Scratch scratch;
  Model model;
  for (std::uint64_t i = 0; i < 6; ++i) model.add_bytes(std::to_string(i), 10 * page + i, i);
  save(model.contents, scratch.path(), small_blocks(8 * page));
  const Reader reader(scratch.path());
  std::map<std::string, std::future<std::string>> loads;
  for (const auto& [name, bytes] : model.expected) {
    loads[name] = std::async(std::launch::async, load_tensor, std::cref(reader), name, bytes.size(),
                             std::nullopt);
  }
  for (auto& [name, load] : loads) CHECK(same(load.get(), model.expected.at(name)));
}

TEST_CASE("a byte tensor of 2^32 + 1 elements comes back exactly", "[.slow]") {
  constexpr std::uint64_t size = (std::uint64_t{1} << 32) + 1;
  const std::uint64_t shard_size = GENERATE(std::uint64_t{4} << 30, std::uint64_t{8} << 30);
  const Scratch scratch;
  OffsetPattern pattern;
  aio::Buffer memory(size);
  pattern.fill(0, memory.bytes().first(size));
  Contents contents;
  contents.tensors.push_back({"huge", DType::u8, {size}, {memory.data(), size}});
  save(contents, scratch.path(),
       {.compression = Compression::none, .shard_size_bytes = shard_size});
  CHECK(verify(scratch.path()).ok());

  std::memset(memory.data(), 0, size);
  const Reader reader(scratch.path());
  const std::span loaded = memory.bytes().first(size);
  reader.read_into("huge", loaded);
  for (std::uint64_t at = 0; at < size; at += 1 << 20) {
    pattern.compare(at, loaded.subspan(at, std::min<std::uint64_t>(1 << 20, size - at)));
  }
  CHECK(pattern.matching == size);
  std::string tail(3, '?');
  pattern.fill(size - 3, span_of(tail));
  CHECK(load_tensor(reader, "huge", 3, Box{{size - 3}, {3}}) == tail);
}

} // namespace dscheckpoint::testing
