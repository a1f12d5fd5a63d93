// The checkpoint in tests/fixtures, which every release must open.
#include "unit/common.hpp"

#include <bit>

namespace dscheckpoint::testing {

fs::path fixtures_folder(); // tests/CMakeLists.txt generates it

namespace {

std::string fixture_noise(std::size_t size, std::uint32_t state) {
  std::string bytes(size, '\0');
  for (char& byte : bytes) {
    state = state * 1664525 + 1013904223;
    byte = static_cast<char>(state >> 24);
  }
  return bytes;
}

} // namespace

TEST_CASE("the checkpoint of format version 1 still opens", "[fixture]") {
  const fs::path path = fixtures_folder() / "format-1";
  Model model;
  std::string repeated;
  for (int i = 0; i < 1200; ++i) repeated += "0123456789";
  model.expected = {{"noise", fixture_noise(10'000, 1)},
                    {"tied", fixture_noise(10'000, 1)},
                    {"repeated", repeated},
                    {"grid", "aAbBcCdDeEfFgGhHiIjJkKlL"},
                    {"nibbles", "wxyz"},
                    {"步数", std::string{'\xe8', 3, 0, 0, 0, 0, 0, 0}},
                    {"empty", ""}};
  check_holds(path, model);

  const Reader reader(path);
  const std::map<std::string, std::pair<DType, Shape>> types{
      {"noise", {DType::f32, {50, 50}}},   {"tied", {DType::f32, {50, 50}}},
      {"repeated", {DType::bf16, {6000}}}, {"grid", {DType::i16, {3, 4}}},
      {"nibbles", {DType::f4, {2, 4}}},    {"步数", {DType::i64, {}}},
      {"empty", {DType::f16, {2, 0}}}};
  for (const auto& [name, type] : types) {
    CHECK(std::pair(reader.tensor(name).dtype, reader.tensor(name).shape) == type);
  }
  CHECK(load_tensor(reader, "grid", 8, Box{{1, 0}, {2, 2}}) == "eEfFiIjJ");
  CHECK(load_file(reader, "config.json", 14) == "{\"layers\": 2}\n");
  CHECK(load_file(reader, "sub/joined.bin", 33) == "head:wxyzaAbBcCdDeEfFgGhHiIjJkKlL");

  const Manifest& manifest = reader.manifest();
  CHECK(manifest.shards.size() == 4);
  CHECK(reader.tensor("grid").pieces.size() == 3);
  CHECK(manifest.tensors.at(reader.tensor("tied").alias_of.value()).name == "noise");
  CHECK(manifest.metadata == Metadata{{"run", "fixture"}});
  CHECK(manifest.files.at(1).metadata == Metadata{{"format", "pt"}});
  CHECK(manifest.directories == std::vector<std::string>{"logs"});
  CHECK(manifest.state == R"({"step":1000,"rate":0.001,"tags":["a",null]})");
}

TEST_CASE("the checkpoint with byte planes, a reused shard and a run record still opens",
          "[fixture]") {
  const fs::path path = fixtures_folder() / "format-1-planes";
  Model model;
  model.expected = {{"odd", "odd"}, {"adapter", std::string(140'000, '\2')}};
  for (const char byte : fixture_noise(3000, 1)) model.expected["widened"] += {0, 0, byte, '\xbc'};
  for (const char byte : fixture_noise(9000, 2)) {
    model.expected["scales"] += static_cast<char>(byte & 0x11);
  }
  for (unsigned value = 0; value < 150 * 431; value += 431) {
    const std::string element{static_cast<char>(value), static_cast<char>(value >> 8)};
    for (int i = 0; i < 1000; ++i) model.expected["frozen"] += element;
  }
  check_holds(path, model);

  const RunRecord run = Reader(path).manifest().run.value();
  CHECK(run.step == 20);
  CHECK(run.sequence == 2);
  CHECK(run.metric == 0.25);
}

TEST_CASE("the checkpoint with the tiered codec still opens", "[fixture]") {
  const auto exponent = [](char byte) { // each is half as common as the one before
    return static_cast<char>(0x3F - std::countr_zero(static_cast<unsigned char>(byte | 0x80)));
  };
  Model model;
  model.expected = {{"odd", "o\xbfz"}};
  const std::string noise = fixture_noise(80'000, 1);
  for (std::size_t i = 0; i < 80'000; i += 2) {
    const char top = exponent(noise[i + 1]);
    model.expected["signed"] += {noise[i], static_cast<char>(top | (noise[i] << 7))};
    if (i >= 24'000) continue;
    model.expected["positive"] += {0, noise[i + 2], noise[i], top};
    model.expected["negative"] += {noise[i], static_cast<char>(top | 0x80)};
  }
  check_holds(fixtures_folder() / "format-1-tiered", model);
}

TEST_CASE("the checkpoint with sealed files and zstd planes still opens", "[fixture]") {
  const fs::path path = fixtures_folder() / "format-1-sealed";
  Model model;
  model.expected = {{"sub/model.safetensors:w", fixture_noise(40'000, 1)},
                    {"wide", fixture_noise(32'768, 2)}};
  std::string& wide = model.expected["wide"];
  for (std::size_t i = 1; i < wide.size(); i += 2) wide[i] &= 0x0F;
  check_holds(path, model);

  const Reader reader(path);
  CHECK(load_file(reader, "config.json", 2) == "{}");
  CHECK(std::ranges::count(reader.manifest().files, true, &FileInfo::sealed) == 3);
}

TEST_CASE("the checkpoint with a piece index still opens", "[fixture]") {
  Model model;
  model.expected = {{"grid", fixture_noise(24, 1)},     {"tied", fixture_noise(24, 1)},
                    {"other", fixture_noise(24, 2)},    {"ragged", fixture_noise(30, 3)},
                    {"long", fixture_noise(10'000, 4)}, {"whole", fixture_noise(7, 5)}};
  check_holds(fixtures_folder() / "format-1-indexed", model);
}

TEST_CASE("the seal with an XOR shard still verifies, and brings back a lost file", "[fixture]") {
  const Scratch scratch;
  const fs::path path = scratch / "sealed";
  fs::copy(fixtures_folder() / "format-1-seal", path, fs::copy_options::recursive);
  const auto statuses = [&] {
    std::string found;
    verify_paths({path}, {}, [&](const Verdict& verdict) { found += verdict.status(); });
    return found;
  };
  CHECK(statuses() == "ok");
  fs::remove(path / "sub" / "noise");
  CHECK(statuses() == "damaged");
  CHECK(repair(path).ok());
  CHECK(read_file(path / "sub" / "noise") == fixture_noise(9000, 2));
}

} // namespace dscheckpoint::testing
