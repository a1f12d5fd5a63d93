// The audit commands, on layouts that only the library can write.
#include "audit/nonfinite.hpp"
#include "audit/sweep.hpp"
#include "unit/common.hpp"

#include <dscheckpoint/audit.hpp>

#include <limits>

namespace dscheckpoint::testing {
namespace {

template <class Value> std::string packed_values(const std::vector<Value>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Value)};
}

Verdict only_verdict(const fs::path& path, const VerifyOptions& options) {
  std::vector<Verdict> verdicts;
  verify_paths({path}, options, [&](const Verdict& verdict) { verdicts.push_back(verdict); });
  REQUIRE(verdicts.size() == 1);
  return verdicts.front();
}

void flip_stored(const fs::path& checkpoint, std::string_view content) {
  for (const std::string& name : names_in(checkpoint)) {
    std::string bytes = read_file(checkpoint / name);
    const std::size_t at = bytes.find(content);
    if (at == std::string::npos) continue;
    bytes[at] ^= 1;
    return write_file(checkpoint / name, bytes);
  }
  FAIL("no file holds those bytes");
}

void check_every_range(const fs::path& checkpoint, const std::string& whole) {
  aio::Context context({});
  const auto set = interop::open(context, store::Place(checkpoint), {});
  std::deque<std::string> found;
  std::vector<auditing::TensorRange> ranges;
  for (std::size_t begin = 0; begin < whole.size(); ++begin) {
    for (std::size_t size = 1; begin + size <= whole.size(); ++size) {
      ranges.push_back({0, begin, {found.emplace_back(size, '?').data(), size}});
    }
  }
  set->read(ranges);
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    CAPTURE(ranges[i].offset, found[i].size());
    REQUIRE(same(found[i], whole.substr(ranges[i].offset, found[i].size())));
  }
}

} // namespace

TEST_CASE("any range of a tensor's bytes can be read, however it is in pieces", "[audit]") {
  using Boxes = std::vector<Box>;
  const Boxes pieces =
      GENERATE(Boxes{{{0, 0, 0}, {3, 3, 2}}}, Boxes{{{0, 0, 1}, {3, 3, 1}}, {{0, 0, 0}, {3, 3, 1}}},
               Boxes{{{0, 0, 0}, {2, 3, 2}}, {{2, 0, 0}, {1, 3, 2}}, {{3, 0, 1}, {0, 3, 1}}},
               Boxes{{{0, 0, 0}, {1, 3, 2}}, {{1, 0, 0}, {2, 1, 2}}, {{1, 1, 0}, {2, 2, 2}}});
  const Scratch scratch;
  Model model;
  const std::string whole = random_bytes(36, 1);
  model.add_pieces("tensor", DType::f16, {3, 3, 2}, 2, whole, pieces);
  save(model.contents, scratch.path());
  check_every_range(scratch.path(), whole);
}

TEST_CASE("a range may cut a packed tensor whose rows are not whole bytes", "[audit]") {
  const Scratch scratch;
  Model model;
  const std::string whole = random_bytes(18, 2);
  model.contents.tensors = {
      {"packed", DType::f6_e2m3, {8, 3}, model.keep(whole.substr(9)), Box{{4, 0}, {4, 3}}},
      {"packed", DType::f6_e2m3, {8, 3}, model.keep(whole.substr(0, 9)), Box{{0, 0}, {4, 3}}}};
  save(model.contents, scratch.path());
  check_every_range(scratch.path(), whole);
}

TEST_CASE("a sweep hands over each chunk once, through a window smaller than a tensor",
          "[audit][concurrent]") {
  const std::vector<std::size_t> counts{0, 1, 99, 100, 101, 2345, 7, 0, 700};
  const Scratch scratch;
  std::array<Model, 2> models;
  std::vector<auditing::SweepItem> items;
  for (std::size_t i = 0; i < counts.size(); ++i) {
    models[0].add_bytes(std::to_string(i), counts[i], i);
    models[1].add_bytes(std::to_string(i), 4 * counts[i], 100 + i);
    items.push_back({auditing::Cut{i, 100}, auditing::Cut{i, 400}});
  }
  save(models[0].contents, scratch / "narrow", small_blocks(page));
  save(models[1].contents, scratch / "wide", small_blocks(page));
  auditing::Session session({});
  const auto narrow = interop::open(session.context, store::Place(scratch / "narrow"), {});
  const auto wide = interop::open(session.context, store::Place(scratch / "wide"), {});

  std::mutex mutex;
  std::array<std::map<std::pair<std::size_t, std::uint64_t>, std::string>, 2> chunks;
  const auto keep = [&](const auditing::Chunk& chunk) {
    const std::lock_guard lock(mutex);
    for (const std::size_t side : {0, 1}) {
      chunks[side][{chunk.item, chunk.number}].append(
          reinterpret_cast<const char*>(chunk.bytes[side].data()), chunk.bytes[side].size());
    }
  };
  auditing::sweep(session, "test", {narrow.get(), wide.get()}, items, keep, GENERATE(500, 2999));
  for (const std::size_t side : {0, 1}) {
    std::vector<std::string> joined(counts.size());
    for (const auto& [place, bytes] : chunks[side]) {
      CHECK(joined[place.first].size() == place.second * items[0][side].chunk_bytes);
      joined[place.first] += bytes;
    }
    for (std::size_t i = 0; i < counts.size(); ++i) {
      CHECK(same(joined[i], models[side].expected.at(std::to_string(i))));
    }
  }
}

TEST_CASE("digest, diff and the scan see through pieces, codecs and aliases", "[audit]") {
  const Shape shape{60, 50};
  std::vector<float> values(3000, 1.5F);
  values[7] = values[2999] = std::numeric_limits<float>::quiet_NaN();
  values[1030] = -std::numeric_limits<float>::infinity();
  const Scratch scratch;
  Model plain;
  plain.add("tied", DType::f32, shape, packed_values(values));
  plain.add("weight", DType::f32, shape, packed_values(values));
  save(plain.contents, scratch / "plain");
  const auto save_in_pieces = [&](const char* name) {
    Model model;
    model.add_pieces("weight", DType::f32, shape, 4, packed_values(values),
                     {{{0, 20}, {60, 30}}, {{0, 0}, {25, 20}}, {{25, 0}, {35, 20}}});
    model.contents.aliases.push_back({"tied", "weight"});
    save(model.contents, scratch / name, small_blocks(page, Compression::zstd));
  };
  save_in_pieces("pieces");
  CHECK(inspect(scratch / "pieces", {.digest = true}).digest ==
        inspect(scratch / "plain", {.digest = true}).digest);
  CHECK(diff(scratch / "plain", scratch / "pieces").identical_count == 2);
  const Verdict verdict = only_verdict(scratch / "pieces", {.nonfinite = true});
  REQUIRE(verdict.nonfinite.value().size() == 2);
  for (const NonfiniteTensor& tensor : *verdict.nonfinite) {
    CHECK(std::tuple(tensor.nan_count, tensor.inf_count, tensor.element_count) ==
          std::tuple(2U, 1U, 3000U));
  }

  values[31 * 50 + 19] = -1;
  save_in_pieces("changed");
  const DiffResult result = diff(scratch / "plain", scratch / "changed");
  REQUIRE(result.differences.size() == 2);
  for (const TensorDifference& entry : result.differences) {
    CHECK(entry.elements.value().changed_count == 1);
    CHECK(entry.elements->largest == 2.5);
    CHECK(entry.elements->largest_at == Shape{31, 19});
  }
}

// Our writer cuts no element, but the format allows it.
TEST_CASE("the scan counts an element that the end of a block or extent cuts", "[audit]") {
  const double infinity = std::numeric_limits<double>::infinity();
  const double nan = std::numeric_limits<double>::quiet_NaN();
  const std::string values =
      packed_values<double>({1, 2, infinity, 0, infinity, nan, 3, -infinity});
  const std::string stream = values.substr(27) + "gap" + values.substr(0, 27);
  const Manifest manifest{
      .shards = {{}},
      .tensors = {{"pairs", DType::c128, {4}, {{std::nullopt, {{0, 40, 27}, {0, 0, 37}}}}}}};
  for (std::size_t block_bytes = 1; block_bytes <= stream.size(); ++block_bytes) {
    auditing::BlockScan scan(manifest);
    for (std::size_t at = 0; at < stream.size(); at += block_bytes) {
      const std::string block = stream.substr(at, block_bytes);
      scan.see(0, at, std::as_bytes(std::span(block)));
    }
    CAPTURE(block_bytes);
    const NonfiniteTensor found = scan.result().at(0);
    CHECK(found.nan_count == 1);
    CHECK(found.inf_count == 2);
  }
}

TEST_CASE("a cancellation ends the wait for a rate limit", "[audit][concurrent]") {
  struct Enough {};
  const Scratch scratch;
  Model model;
  model.add_bytes("tensor", 8 * page, 1);
  save(model.contents, scratch.path(), small_blocks());
  VerifyOptions options{.max_bytes_per_second = 1}; // hours, unless it is cancelled
  options.io.on_progress = [calls = 0](const Progress&) mutable {
    if (++calls == 2) throw Enough{};
  };
  CHECK_THROWS_AS(only_verdict(scratch.path(), options), Enough);
}

TEST_CASE("a checkpoint that is deleted during the search is left out", "[audit]") {
  const Scratch scratch;
  Model model;
  model.add_bytes("tensor", 100, 1);
  for (const char* name : {"a", "b", "c"}) save(model.contents, scratch / name);
  std::vector<fs::path> sound;
  VerifyOptions options{.recursive = true};
  options.io.on_progress = [&](const Progress& progress) {
    std::error_code busy; // a later report tries again
    if (sound.size() == 1 && progress.bytes_total > 0) fs::remove_all(scratch / "c", busy);
  };
  verify_paths({scratch.path()}, options, [&](const Verdict& verdict) {
    CHECK(verdict.report.ok());
    sound.push_back(verdict.path);
  });
  CHECK(sound == std::vector{scratch / "a", scratch / "b"});
}

TEST_CASE("a salvage keeps aliases right, and goes on if more is lost meanwhile", "[audit]") {
  const Scratch scratch;
  Model model;
  for (const int i : {0, 1, 2, 3}) model.add_bytes("t" + std::to_string(i), 2 * page, i);
  model.contents.aliases = {{"same0", "t0"}, {"same3", "t3"}};
  save(model.contents, scratch / "ckpt", small_blocks());
  flip_stored(scratch / "ckpt", model.expected["t0"].substr(page, 16));
  ExportOptions options;
  int stage = 0;
  options.io.on_progress = [&](const Progress& progress) {
    if (stage == 0 && progress.phase == "verify") stage = 1;
    if (stage != 1 || progress.phase != "load") return;
    flip_stored(scratch / "ckpt", model.expected["t2"].substr(0, 16));
    stage = 2;
  };
  const SalvageResult result = salvage(scratch / "ckpt", scratch / "out.safetensors", options);
  CHECK(result.lost_tensors == std::vector<std::string>{"same0", "t0", "t2"});
  CHECK(result.faults.size() == 2);

  Model left;
  left.add("t1", DType::u8, {2 * page}, model.expected["t1"]);
  for (const char* name : {"t3", "same3"})
    left.add(name, DType::u8, {2 * page}, model.expected["t3"]);
  save_files({scratch / "out.safetensors"}, scratch / "again");
  check_holds(scratch / "again", left);
}

} // namespace dscheckpoint::testing
