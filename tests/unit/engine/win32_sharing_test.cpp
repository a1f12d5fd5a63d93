// Files that another program holds, as virus scanners and indexers do, and read-only ones.
#include "support/watched_os.hpp"
#include "unit/common.hpp"
#include "unit/win32_detour.hpp"

namespace dscheckpoint::testing {
namespace {

aio::win32::Owned hold(const fs::path& path) {
  aio::win32::Owned file(
      CreateFileW(path.c_str(), GENERIC_READ, FILE_SHARE_READ, nullptr, OPEN_EXISTING, 0, nullptr));
  REQUIRE(file);
  return file;
}

// Holds a file until the library has paused for it a few times.
std::shared_ptr<WatchedOs> holding_briefly(const fs::path& path) {
  auto os = std::make_shared<WatchedOs>();
  os->on_pause = [file = std::make_shared<aio::win32::Owned>(hold(path)), count = 0](auto) mutable {
    if (++count == 3) *file = {};
  };
  return os;
}

std::shared_ptr<WatchedOs> never_pausing() {
  auto os = std::make_shared<WatchedOs>();
  os->on_pause = [](auto) {};
  return os;
}

Model weights(std::uint64_t seed) {
  Model model;
  model.add_bytes("weight", 3 * page, seed);
  return model;
}

fs::path only_shard(const fs::path& checkpoint) {
  return checkpoint / Reader(checkpoint).manifest().shards.at(0).name;
}

} // namespace

TEST_CASE("a commit waits for a program that holds the manifest or an old shard", "[win32]") {
  const Scratch scratch;
  const fs::path path = scratch / "c";
  save(weights(1).contents, path);
  const auto os =
      holding_briefly(GENERATE(true, false) ? path / "manifest.json" : only_shard(path));
  const Model model = weights(2);
  const SaveResult result = save(model.contents, path, {.io = {.os = os}, .overwrite = true});
  CHECK(result.statistics.retries > 0);
  CHECK(result.statistics.warnings.empty());
  check_holds(path, model);
  CHECK(names_in(path) == committed_names(path));
}

TEST_CASE("a manifest that is held for good fails the save and stays whole", "[win32]") {
  const Scratch scratch;
  const fs::path path = scratch / "c";
  const Model old = weights(1);
  save(old.contents, path);
  const auto held = hold(path / "manifest.json");
  const Error error = error_of(
      [&] { save(weights(2).contents, path, {.io = {.os = never_pausing()}, .overwrite = true}); });
  CHECK(error.kind() == ErrorKind::io);
  CHECK(mentions(error, "other program"));
  check_holds(path, old);
  CHECK(names_in(path) == committed_names(path));
}

TEST_CASE("rotation goes on past a file that is held, and removes it later", "[win32]") {
  const Scratch scratch;
  Manager manager(scratch.path(),
                  {.retention = {.keep_last = 1}, .save = {.io = {.os = never_pausing()}}});
  const Model model = weights(1);
  manager.save(1, model.contents);
  const fs::path first = manager.path_of(1);
  auto held = hold(GENERATE(true, false) ? first / "manifest.json" : only_shard(first));
  CHECK_FALSE(manager.save_async(2, model.contents).wait().statistics.warnings.empty());
  check_holds(manager.path_of(2), model);
  CHECK(fs::exists(first));

  held = {};
  manager.save(3, model.contents);
  check_holds(manager.path_of(3), model);
  REQUIRE(list_run(scratch.path()).size() == 1);
  CHECK_FALSE(fs::exists(first));
}

// Wine lacks FileRenameInfoEx, so here its request is passed on as the older kind, which has the
// same layout and takes only the first flag.
TEST_CASE("a commit asks for a rename with POSIX semantics first", "[win32]") {
  const Scratch scratch;
  save(weights(1).contents, scratch / "c");
  const Model model = weights(2);
  std::vector<DWORD> flags;
  std::size_t done_count = 0;
  const Detour renames(__imp_SetFileInformationByHandle,
                       [&](auto real, HANDLE file, auto subject, LPVOID request, DWORD size) {
                         if (subject != 22) return real(file, subject, request, size);
                         flags.push_back(*static_cast<DWORD*>(request));
                         *static_cast<DWORD*>(request) &= 1U;
                         const BOOL done = real(file, FileRenameInfo, request, size);
                         done_count += done != FALSE ? 1 : 0;
                         return done;
                       });
  save(model.contents, scratch / "c", {.overwrite = true});
  CHECK(flags == std::vector<DWORD>{3, 3}); // the marker's rename, and the commit
  CHECK(done_count == 2);
  check_holds(scratch / "c", model);
}

TEST_CASE("an old shard that is marked read-only is removed all the same", "[win32]") {
  const Scratch scratch;
  save(weights(1).contents, scratch / "c");
  REQUIRE(SetFileAttributesW(only_shard(scratch / "c").c_str(), FILE_ATTRIBUTE_READONLY));
  CHECK(save(weights(2).contents, scratch / "c", {.overwrite = true}).statistics.warnings.empty());
  CHECK(names_in(scratch / "c") == committed_names(scratch / "c"));
}

} // namespace dscheckpoint::testing
