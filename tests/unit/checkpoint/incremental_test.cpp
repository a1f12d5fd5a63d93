// Saves that take unchanged shards from a base.
#include "support/watched_os.hpp"
#include "unit/common.hpp"

namespace dscheckpoint::testing {
namespace {

// A hundred tensors of two pages each. The first `changed` differ from those of other versions.
Model partly_frozen(std::uint64_t version, std::uint64_t changed = 1) {
  Model model;
  for (std::uint64_t i = 0; i < 100; ++i) {
    model.add_bytes("t" + std::to_string(i), 2 * page, i < changed ? 1000 * version + i : i);
  }
  return model;
}

struct WithBase {
  WithBase() {
    save(partly_frozen(1).contents, base, options);
    options.base = base;
  }

  [[nodiscard]] fs::path base_shard(std::size_t index) const {
    return base / Reader(base).manifest().shards.at(index).name;
  }

  Scratch scratch;
  fs::path base = scratch / "base";
  fs::path path = scratch / "new";
  SaveOptions options = small_blocks(100 * page); // two shards
};

constexpr std::uint64_t base_shard_bytes = (1 + 100 + 2) * page; // header, blocks and table

} // namespace

TEST_CASE_METHOD(WithBase, "only the blocks that changed are written",
                 "[incremental][concurrent]") {
  const Model model = partly_frozen(2);
  const auto os = std::make_shared<WatchedOs>();
  options.io.os = os;
  const SaveResult result = save(model.contents, path, options);
  CHECK(os->seen().bytes_queued_to_write == 4 * page); // two blocks, a header and a table
  CHECK(result.statistics.bytes_written == 4 * page + fs::file_size(path / "manifest.json"));
  CHECK(result.reused_bytes == 2 * base_shard_bytes);
  CHECK(fs::equivalent(base_shard(0), path / Reader(path).manifest().shards.at(0).name));
  check_holds(base, partly_frozen(1));
  fs::remove_all(base);
  check_holds(path, model);
}

TEST_CASE_METHOD(WithBase, "a checkpoint can be its own base, again and again", "[incremental]") {
  options.overwrite = options.verify = true;
  for (std::uint64_t version = 2; version < 5; ++version) {
    const Model model = partly_frozen(version);
    const SaveResult result = save(model.contents, base, options);
    CHECK(result.reused_bytes == 2 * base_shard_bytes);
    CHECK(result.shard_count == 3);
    check_holds(base, model);
    CHECK(names_in(base) == committed_names(base));
  }
}

TEST_CASE_METHOD(WithBase, "blocks are found by their content, under any name and in any order",
                 "[incremental]") {
  Model model;
  for (std::uint64_t i = 99; i > 0; --i) model.add_bytes("u" + std::to_string(i), 2 * page, i);
  model.add_bytes("twin", 2 * page, 7);
  const SaveResult result = save(model.contents, path, options);
  CHECK(result.shard_count == 2);
  CHECK(result.reused_bytes == 2 * base_shard_bytes);
  check_holds(path, model);
}

TEST_CASE_METHOD(WithBase, "a shard is linked only while half of it is wanted", "[incremental]") {
  const std::uint64_t changed = GENERATE(25U, 26U); // of the first shard's 50 tensors
  const Model model = partly_frozen(2, changed);
  CHECK(save(model.contents, path, options).reused_bytes ==
        (changed == 25 ? 2 : 1) * base_shard_bytes);
  check_holds(path, model);
}

TEST_CASE("one block of zeros does not keep a dead shard of zeros alive", "[incremental]") {
  const Scratch scratch;
  Model before;
  before.add("moments", DType::u8, {20 * page}, std::string(20 * page, '\0'));
  Model after;
  after.add_bytes("moments", 19 * page, 1);
  after.add("unused", DType::u8, {page}, std::string(page, '\0'));
  SaveOptions options = small_blocks();
  save(before.contents, scratch / "base", options);
  options.base = scratch / "base";
  CHECK(save(after.contents, scratch / "new", options).reused_bytes == 0);
  CHECK(save(before.contents, scratch / "same", options).reused_bytes == 22 * page);
}

TEST_CASE_METHOD(WithBase, "what is wrong with a base is a warning, and is written afresh",
                 "[incremental]") {
  const fs::path shard = base_shard(0);
  std::uint64_t reused = base_shard_bytes;
  SECTION("a flipped bit in the header, a block or the table") {
    std::string bytes = read_file(shard);
    bytes.at(GENERATE(100U, 50 * 4096U, 101 * 4096U)) ^= 1;
    write_file(shard, bytes);
  }
  SECTION("a lost shard") { fs::remove(shard); }
  SECTION("a shard that is a symbolic link") {
    fs::rename(shard, base / "blob");
    if (!try_symlink(base / "blob", shard)) return;
  }
  SECTION("no base") {
    fs::remove_all(base);
    reused = 0;
  }
  const Model model = partly_frozen(2);
  const SaveResult result = save(model.contents, path, options);
  CHECK(result.reused_bytes == reused);
  CHECK(result.statistics.warnings.size() == 1);
  fs::remove_all(base);
  check_holds(path, model);
}

TEST_CASE_METHOD(WithBase, "where links are refused every block is written", "[incremental]") {
  const auto os = std::make_shared<WatchedOs>();
  os->refuse(Call::link, GENERATE(EXDEV, EPERM, EMLINK));
  options.io.os = os;
  const Model model = partly_frozen(2);
  const SaveResult result = save(model.contents, path, options);
  CHECK(result.reused_bytes == 0);
  CHECK(std::ranges::any_of(result.statistics.fallbacks, [](const std::string& message) {
    return message.starts_with("hard links are unavailable");
  }));
  check_holds(path, model);
  CHECK(names_in(path) == committed_names(path));
}

TEST_CASE_METHOD(WithBase, "a save that fails after linking leaves the base whole",
                 "[incremental]") {
  options.io.on_progress = [](const Progress& progress) {
    if (progress.phase == "save") throw Error(ErrorKind::interrupted, "stop");
  };
  CHECK(mentions(error_of([&] { save(partly_frozen(2).contents, path, options); }), "stop"));
  CHECK_FALSE(fs::exists(path));
  check_holds(base, partly_frozen(1));
}

TEST_CASE("an incremental Manager links compressed shards from the step that it then deletes",
          "[incremental][manager][concurrent]") {
  const Scratch scratch;
  Manager manager(scratch.path(),
                  {.retention = {.keep_last = 1},
                   .save = {.io = {.block_size_bytes = 4 * page}, .compression = Compression::zstd},
                   .incremental = true});
  for (std::uint64_t step = 1; step <= 3; ++step) {
    Model model;
    model.add("frozen", DType::bf16, {40 * page}, compressible_bytes(80 * page, 1));
    model.add_bytes("adapter", 2 * page, step);
    const SaveResult result = manager.save_async(step, model.contents).wait();
    CHECK(result.stored_bytes < 60 * page);
    CHECK((result.stored_bytes - result.reused_bytes < 5 * page) == (step > 1));
    CHECK(list_run(scratch.path()).size() == 1);
    check_holds(manager.path_of(step), model);
  }
}

} // namespace dscheckpoint::testing
