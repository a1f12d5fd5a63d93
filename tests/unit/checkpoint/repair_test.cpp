// Parity, the spare manifest, and repair.
#include "unit/common.hpp"

#include <fstream>
#include <random>

namespace dscheckpoint::testing {

fs::path fixtures_folder(); // tests/CMakeLists.txt generates it

namespace {

using Snapshot = std::map<std::string, std::string>; // a checkpoint's files, by name

Snapshot snapshot_of(const fs::path& checkpoint) {
  Snapshot files;
  for (const std::string& name : names_in(checkpoint)) files[name] = read_file(checkpoint / name);
  return files;
}

void overwrite_at(const fs::path& path, std::uint64_t offset, std::string_view bytes) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  file.seekp(static_cast<std::streamoff>(offset));
  REQUIRE(file.write(bytes.data(), static_cast<std::streamsize>(bytes.size())).flush().good());
}

void flip_at(const fs::path& path, std::uint64_t offset, unsigned bit = 0) {
  char byte = 0;
  REQUIRE(
      std::ifstream(path, std::ios::binary).seekg(static_cast<std::streamoff>(offset)).get(byte));
  overwrite_at(path, offset, std::string(1, static_cast<char>(byte ^ (1U << bit))));
}

// A saved checkpoint of one shard, and the bytes that a repair must bring back.
struct Protected {
  explicit Protected(double parity, std::size_t size_bytes = 100 * page,
                     std::size_t block_bytes = 8 * page) {
    model.add_bytes("noise", size_bytes, 1);
    model.add("text", DType::u8, {16 * page}, compressible_bytes(16 * page, 2));
    options.io.block_size_bytes = block_bytes;
    options.compression = Compression::zstd;
    options.parity = parity;
    stored_bytes = save(model.contents, path, options).stored_bytes;
    original = snapshot_of(path);
    const Manifest manifest = Reader(path).manifest();
    REQUIRE(manifest.shards.size() == 1);
    info = manifest.shards[0];
    shard = path / info.name;
    parity_file = fs::path(shard).replace_extension(".parity");
    spare = path / (manifest.id + ".spare");
  }

  void check_repairs() const {
    const VerifyReport found = verify(path);
    REQUIRE(!found.ok());
    CHECK(gravest_kind(found.faults) == ErrorKind::damaged);
    CHECK(found.repairable);
    REQUIRE(repair(path).ok());
    REQUIRE((snapshot_of(path) == original));
  }

  void check_gives_up(const RepairOptions& with = {}) const {
    const Snapshot before = snapshot_of(path);
    CHECK(!verify(path).repairable);
    const RepairReport report = repair(path, with);
    REQUIRE(!report.ok());
    CHECK(mentions(Error(report.faults.front()), "beyond repair"));
    CHECK(report.repaired.empty());
    CHECK((snapshot_of(path) == before));
  }

  [[nodiscard]] fs::path copy_as(const std::string& name) const {
    fs::copy(path, scratch / name);
    return scratch / name;
  }

  Scratch scratch;
  fs::path path = scratch / "checkpoint";
  Model model;
  SaveOptions options;
  std::uint64_t stored_bytes = 0;
  Snapshot original;
  ShardInfo info;
  fs::path shard, parity_file, spare;
};

// Outside Windows, CMake configures the tests without ISA-L only if it is told to.
#ifdef DSCHECKPOINT_HAS_ISAL

void try_flips_and_runs(const Protected& saved, std::size_t run_bytes, unsigned trials) {
  const std::uint64_t parity_size = fs::file_size(saved.parity_file);
  for (unsigned seed = 0; seed < trials; ++seed) {
    CAPTURE(seed);
    std::mt19937_64 random(seed);
    for (int flip = 0; flip < 4; ++flip) {
      const std::uint64_t at = random() % (saved.info.size_bytes + parity_size);
      const bool in_shard = at < saved.info.size_bytes;
      flip_at(in_shard ? saved.shard : saved.parity_file,
              in_shard ? at : at - saved.info.size_bytes, random() % 8);
    }
    saved.check_repairs();
    overwrite_at(saved.shard, random() % (saved.info.size_bytes - run_bytes),
                 std::string(run_bytes, '\0'));
    saved.check_repairs();
  }
}

TEST_CASE("a save with parity loads as usual, and counts what it adds", "[repair]") {
  const Protected saved(0.1);
  check_holds(saved.path, saved.model);
  std::uint64_t total_bytes = 0;
  for (const auto& file : saved.original) total_bytes += file.second.size();
  CHECK(saved.original.size() == 4);
  CHECK(saved.stored_bytes == total_bytes);
  CHECK(verify(saved.path).bytes_checked == total_bytes);
  // A tenth of 118 pages is three pages in each of four rows, and the table is one more.
  CHECK(fs::file_size(saved.parity_file) == 13 * page);
  const RepairReport nothing = repair(saved.path);
  CHECK((nothing.ok() && nothing.repaired.empty() && nothing.statistics.bytes_written == 0));
}

TEST_CASE("a flip in any page of any file is repaired byte for byte", "[repair]") {
  const Protected saved(0.25, 12 * page);
  for (const auto& [name, bytes] : saved.original) {
    for (std::size_t start = 0; start < bytes.size(); start += page * sweep_stride()) {
      CAPTURE(name, start);
      flip_at(saved.path / name, start + (start / page * 37) % std::min(page, bytes.size()));
      saved.check_repairs();
    }
  }
}

TEST_CASE("four scattered flips, or a run as long as the parity, are repaired", "[repair]") {
  const Protected saved(0.02, 2 << 20, 64 << 10);
  try_flips_and_runs(saved, 4 * saved.info.parity.value().row_bytes - page, 4);
}

TEST_CASE("2% of parity on a gigabyte repairs four flips, or a run of 8 MiB", "[.slow][repair]") {
  try_flips_and_runs(Protected(0.02, 1'000'000'000, 1 << 20), 8 << 20, 100);
}

TEST_CASE("a column survives four losses, and a fifth is reported", "[repair]") {
  const Protected saved(0.1);
  const std::uint64_t row_bytes = saved.info.parity.value().row_bytes;
  const std::uint64_t in_parity = GENERATE(0U, 1U, 3U);
  const auto damage = [&](std::uint64_t count) {
    for (std::uint64_t i = 0; i < count; ++i) {
      flip_at(i < in_parity ? saved.parity_file : saved.shard, i * row_bytes + page + 5);
    }
  };
  damage(4);
  saved.check_repairs();
  damage(5);
  saved.check_gives_up();
  CHECK(repair(saved.path).faults.back().kind == ErrorKind::damaged);
}

TEST_CASE("files that are lost, cut short or extended are repaired", "[repair]") {
  const Protected saved(0.1);
  for (const fs::path& file : {saved.path / "manifest.json", saved.spare, saved.parity_file}) {
    CAPTURE(file);
    fs::remove(file);
    saved.check_repairs();
    fs::resize_file(file, 0);
    saved.check_repairs();
  }
  for (const std::uint64_t size :
       {saved.info.size_bytes - 9 * page - 1, saved.info.size_bytes + 1}) {
    fs::resize_file(saved.shard, size);
    fs::remove(saved.path / "manifest.json");
    saved.check_repairs();
  }
  fs::remove(saved.shard);
  saved.check_gives_up();
}

TEST_CASE("a damaged parity table costs only the blocks that are damaged too", "[repair]") {
  const Protected saved(0.1);
  const std::uint64_t table_offset = 4 * saved.info.parity.value().row_bytes;
  overwrite_at(saved.parity_file, table_offset, std::string(400, '\0')); // of the first 50 pages
  flip_at(saved.shard, 70 * page);
  saved.check_repairs();
}

TEST_CASE("the spare of a save that never committed is not made a checkpoint", "[repair]") {
  const Protected saved(0.1);
  const std::string marker = GENERATE(".pending", ".dead");
  fs::rename(saved.path / "manifest.json", fs::path(saved.spare).replace_extension(marker));
  const Snapshot before = snapshot_of(saved.path);
  CHECK(gravest_kind(verify(saved.path).faults) == ErrorKind::incomplete);
  CHECK(error_of([&] { static_cast<void>(repair(saved.path)); }).kind() == ErrorKind::incomplete);
  CHECK((snapshot_of(saved.path) == before));
}

TEST_CASE("the spare of a replaced generation never stands in for the manifest", "[repair]") {
  Protected saved(0.1);
  saved.options.overwrite = true;
  saved.options.parity = 0;
  save(saved.model.contents, saved.path, saved.options);
  CHECK(names_in(saved.path) == committed_names(saved.path));
  for (const auto& [name, bytes] : saved.original) { // as if the save was killed before it tidied
    if (name != "manifest.json") write_file(saved.path / name, bytes);
  }
  flip_at(saved.path / "manifest.json", 60);
  CHECK(error_of([&] { static_cast<void>(repair(saved.path)); }).kind() == ErrorKind::damaged);
  fs::remove(saved.path / "manifest.json");
  CHECK(error_of([&] { static_cast<void>(repair(saved.path)); }).kind() == ErrorKind::incomplete);
}

TEST_CASE("another save's shard and parity are not taken for sound", "[repair]") {
  const Protected saved(0.1);
  const Protected other(0.1);
  write_file(saved.shard, read_file(other.shard));
  write_file(saved.parity_file, read_file(other.parity_file));
  saved.check_gives_up();
}

TEST_CASE("parity makes up for what every copy has lost", "[repair]") {
  const Protected saved(0.1);
  const fs::path copy = saved.copy_as("copy");
  fs::remove(saved.shard);
  fs::remove(saved.parity_file);
  flip_at(copy / saved.info.name, 20 * page);
  const RepairReport report = repair(saved.path, {.copies = {copy}});
  CHECK(report.ok());
  CHECK(report.bytes_from_parity == page);
  CHECK(report.bytes_from_copies == saved.info.size_bytes - page);
  CHECK((snapshot_of(saved.path) == saved.original));
}

TEST_CASE("an incremental save keeps the parity of the shards that it reuses", "[repair]") {
  Protected saved(0.1);
  const fs::path next = saved.scratch / "next";
  saved.options.base = saved.path;
  const SaveResult result = save(saved.model.contents, next, saved.options);
  CHECK(result.reused_bytes == saved.info.size_bytes + fs::file_size(saved.parity_file));
  const Snapshot original = snapshot_of(next);
  flip_at(saved.shard, 20 * page); // the two share this file
  CHECK(repair(next).ok());
  CHECK((snapshot_of(next) == original));
  fs::remove(saved.shard);
  CHECK(repair(saved.path, {.copies = {next}}).ok());
  CHECK((snapshot_of(saved.path) == saved.original));

  saved.options.parity = 0;
  CHECK(save(saved.model.contents, saved.scratch / "plain", saved.options).reused_bytes > 0);
  CHECK(names_in(saved.scratch / "plain").size() == 2);
  saved.options.base = saved.scratch / "plain";
  saved.options.parity = 0.1;
  CHECK(save(saved.model.contents, saved.scratch / "last", saved.options).reused_bytes == 0);
}

TEST_CASE("every share of parity suits shards of any size", "[repair]") {
  const double share = GENERATE(0.005, 0.0159, 0.5);
  const std::size_t size_bytes = GENERATE(as<std::size_t>(), 1, 252 * page, 1009 * page + 1);
  const Scratch scratch;
  Model model;
  model.add_bytes("noise", size_bytes, 3);
  model.add("zeros", DType::u8, {size_bytes}, std::string(size_bytes, '\0'));
  save(model.contents, scratch / "a",
       {.verify = true,
        .compression = Compression::zstd,
        .shard_size_bytes = size_bytes + page,
        .parity = share});
  const Snapshot original = snapshot_of(scratch / "a");
  const Manifest manifest = Reader(scratch / "a").manifest();
  for (const ShardInfo& shard : manifest.shards) flip_at(scratch / "a" / shard.name, page);
  CHECK(repair(scratch / "a").ok());
  CHECK((snapshot_of(scratch / "a") == original));
}

#else

TEST_CASE("a build without ISA-L refuses to write parity, and says why", "[repair]") {
  WARN("skipped: the tests of parity are not compiled, since this build has no ISA-L");
  const Scratch scratch;
  CHECK(mentions(error_of([&] { save({}, scratch / "a", {.parity = 0.02}); }), "ISA-L"));
  CHECK(names_in(scratch.path()).empty());
}

#endif

TEST_CASE("copies that are damaged in different blocks mend each other", "[repair]") {
  const Protected saved(0);
  const fs::path copy = saved.copy_as("copy");
  flip_at(saved.shard, 3 * page);
  flip_at(saved.shard, saved.info.size_bytes - 1);
  saved.check_gives_up();
  flip_at(saved.path / "manifest.json", 100);
  flip_at(copy / saved.info.name, 50 * page);
  flip_at(copy / saved.info.name, 0);
  const Snapshot copy_before = snapshot_of(copy);

  const RepairReport report = repair(saved.path, {.copies = {copy}});
  CHECK(report.ok());
  CHECK(report.repaired == std::vector<std::string>{"manifest.json", saved.info.name});
  CHECK(report.bytes_from_parity == 0);
  CHECK((snapshot_of(saved.path) == saved.original));
  CHECK((snapshot_of(copy) == copy_before));

  flip_at(saved.shard, 50 * page + 1);
  saved.check_gives_up({.copies = {copy}});
  fs::remove(saved.shard);
  CHECK(repair(saved.path, {.copies = {copy, saved.scratch / "copy"}}).repaired.empty());
}

TEST_CASE("a checkpoint that is no copy is refused", "[repair]") {
  const Protected saved(0);
  const Protected other(0);
  const Error error =
      error_of([&] { static_cast<void>(repair(saved.path, {.copies = {other.path}})); });
  CHECK(error.kind() == ErrorKind::usage);
  CHECK(mentions(error, "no shard of this checkpoint"));
}

TEST_CASE("the fixture with parity verifies in every build, and is repaired in one with ISA-L",
          "[repair][fixture]") {
  const fs::path fixture = fixtures_folder() / "format-1-parity";
  const Scratch scratch;
  const fs::path path = scratch / "copy";
  fs::copy(fixture, path);
  CHECK(verify(path).ok());
  const std::string shard = Reader(path).manifest().shards.at(0).name;
  overwrite_at(path / shard, 2 * page, std::string(8 * page, '\0'));
  const bool is_repairable = verify(path).repairable;
  const RepairReport report = repair(path);
  CHECK(is_repairable == report.ok());
#ifdef DSCHECKPOINT_HAS_ISAL
  CHECK(report.ok());
#else
  REQUIRE(!report.ok());
  CHECK(mentions(Error(report.faults.front()), "ISA-L"));
  CHECK(repair(path, {.copies = {fixture}}).ok());
#endif
  CHECK((snapshot_of(path) == snapshot_of(fixture)));
}

TEST_CASE("a share of parity that cannot be had is refused before anything is written",
          "[repair]") {
  const Scratch scratch;
  const double share = GENERATE(-0.1, 0.001, 2.0, std::numeric_limits<double>::quiet_NaN());
  CHECK(mentions(error_of([&] { save({}, scratch / "a", {.parity = share}); }), "0.5% to 50%"));
  CHECK(names_in(scratch.path()).empty());
}

} // namespace
} // namespace dscheckpoint::testing
