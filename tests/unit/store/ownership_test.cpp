// A file is removed for what it holds, and never for its name alone.
#include "format/names.hpp"
#include "store/saves.hpp"
#include "unit/common.hpp"

namespace dscheckpoint::testing {
namespace {

constexpr std::string_view uuid = "9f1c2d3e4b5a46978899aabbccddeeff";
constexpr std::string_view other_id = "0123456789abcdef0123456789abcdef";

// A step of a run, which every kind of clearing visits.
struct ClearedStep {
  ClearedStep() {
    model.add_bytes("weight", 6000, 1);
    manager.save(1, model.contents);
  }

  void clear_every_way() {
    collect_garbage(scratch.path(), false);
    manager.save(1, model.contents);
    manager.save(2, model.contents);
  }

  [[nodiscard]] fs::path shard() const { return step / Reader(step).manifest().shards.at(0).name; }

  Scratch scratch;
  Model model;
  Manager manager{scratch.path(), {.retention = {.keep_last = 1}, .save = small_blocks()}};
  fs::path step = manager.path_of(1);
};

TEST_CASE("a user's files with the names of ours are kept", "[ownership]") {
  ClearedStep run;
  std::string id(uuid);
  std::string content = "mine";
  SECTION("with content") { id = GENERATE(std::string(uuid), std::string(other_id)); }
  SECTION("a manifest of another program's") { content = R"({"checksum":")" + id + R"(","a":1})"; }
  SECTION("empty") {
    id = GENERATE(std::string(uuid), std::string(other_id));
    content.clear();
  }
  Names names;
  for (const char* suffix :
       {".tmp", ".pending", ".dead", ".spare", "-00000.shard", "-00000.parity"}) {
    write_file(run.step / *names.insert(id + suffix).first, content);
  }
  fs::create_directory(run.step / *names.insert(id + "-00001.shard").first);
  const fs::path meeting = run.step / *names.insert(id + "-1.meeting").first;
  fs::create_directory(meeting);
  write_file(meeting / "verdict", "guilty");

  CHECK(collect_garbage(run.scratch.path(), true).files.empty());
  run.clear_every_way();
  CHECK(names_in(run.step) == names);
  CHECK(read_file(run.step / (id + ".tmp")) == content);
  CHECK(read_file(meeting / "verdict") == "guilty");
}

TEST_CASE("a user's file is kept even if it has the ID of a real save", "[ownership]") {
  ClearedStep run;
  const std::string name =
      Reader(run.step).manifest().id + GENERATE(".tmp", "-00099.shard", ".spare");
  write_file(run.step / name, "mine");
  run.clear_every_way();
  CHECK(names_in(run.step) == Names{name});
}

TEST_CASE("a shard that is damaged past recognition goes with its manifest", "[ownership]") {
  ClearedStep run;
  write_file(run.shard(), random_bytes(fs::file_size(run.shard()), 3));
  SECTION("replaced") {
    run.manager.save(1, run.model.contents);
    CHECK(names_in(run.step) == committed_names(run.step));
  }
  SECTION("rotated") {
    run.manager.save(2, run.model.contents);
    CHECK_FALSE(fs::exists(run.step));
  }
}

TEST_CASE("another program's manifest is not overwritten, whatever it starts with", "[ownership]") {
  const Scratch scratch;
  const std::string theirs = R"({"checksum":")" + std::string(other_id) + R"(","files":[]})";
  write_file(scratch / "manifest.json", theirs);
  write_file(scratch / (std::string(uuid) + "-00000.shard"), "theirs too");
  CHECK(mentions(error_of([&] { save({}, scratch.path(), {.overwrite = true}); }),
                 "belongs to no checkpoint"));
  CHECK(read_file(scratch / "manifest.json") == theirs);
}

TEST_CASE("a user's empty folder with a step's name is kept, and is no step", "[ownership]") {
  ClearedStep run;
  fs::create_directory(run.manager.path_of(7));
  run.clear_every_way();
  CHECK(fs::is_directory(run.manager.path_of(7)));
  CHECK(list_run(run.scratch.path()).size() == 1);
}

TEST_CASE("an empty step folder goes with its tombstone, if that is ours", "[ownership]") {
  ClearedStep run;
  const fs::path ours = run.scratch / format::tombstone_name({store::new_id(), 7});
  const fs::path theirs = run.scratch / format::tombstone_name({std::string(uuid), 8});
  for (const std::uint64_t step : {7, 8}) fs::create_directory(run.manager.path_of(step));
  for (const fs::path& path : {ours, theirs}) write_file(path, "");
  CHECK(collect_garbage(run.scratch.path(), true).files == std::vector{ours});
  run.clear_every_way();
  CHECK(!fs::exists(ours));
  CHECK(!fs::exists(run.manager.path_of(7)));
  CHECK(fs::exists(theirs));
  CHECK(fs::is_directory(run.manager.path_of(8)));
}

TEST_CASE("a run does not take a user's folder for its marker", "[ownership]") {
  const Scratch scratch;
  const fs::path theirs = scratch / ("run-" + std::string(uuid));
  fs::create_directory(theirs);
  Manager(scratch.path()).save(1, {});
  fs::remove(theirs);
  CHECK(list_run(scratch.path()).at(0).owned);
}

} // namespace
} // namespace dscheckpoint::testing
