// A run folder that is looked at, or cleaned, while its Manager is at work.
#include "faults/scenarios.hpp"
#include "support/catch.hpp"

#include <atomic>
#include <cerrno>

namespace dscheckpoint::testing {
namespace {

Manager keeping_one(const Path& root, const WatchedOs::Hook& hook = {}) {
  return {
      root,
      {.retention = {.keep_last = 1}, .save = small_save(small_io(watch_real_os(hook)), false)}};
}

// Lists the run, with `change` made just before the listing's call number `moment`.
std::optional<std::vector<StepInfo>> list_across(const Path& root, unsigned moment,
                                                 const std::function<void()>& change) {
  unsigned call_count = 0;
  const auto os = watch_real_os([&](const Event&) {
    if (call_count++ == moment) change();
    return Fate{};
  });
  std::vector<StepInfo> steps = list_run(root, small_io(os));
  return call_count > moment ? std::optional(steps) : std::nullopt;
}

TEST_CASE("a step that commits while the run is listed is not called damaged", "[run]") {
  const Workspace workspace;
  unsigned moment = 0;
  for (;; ++moment) {
    INFO("call " << moment);
    workspace.reset({});
    Manager manager = keeping_one(workspace.root());
    manager.save(1, model(1).contents());
    // The save is put back to just before its commit.
    const Path manifest = manager.path_of(1) / "manifest.json";
    const Path marker =
        manager.path_of(1) / (Reader(manager.path_of(1)).manifest().id + ".pending");
    std::filesystem::rename(manifest, marker);
    const auto steps =
        list_across(workspace.root(), moment, [&] { std::filesystem::rename(marker, manifest); });
    if (!steps) break;
    CHECK(steps->at(0).status != StepStatus::damaged);
  }
  CHECK(moment > 3);
}

TEST_CASE("a step that is replaced or deleted while the run is listed is not called damaged",
          "[run]") {
  const std::uint64_t next_step = GENERATE(1U, 2U);
  const Workspace workspace;
  unsigned moment = 0;
  for (;; ++moment) {
    INFO("call " << moment);
    workspace.reset({});
    Manager manager = keeping_one(workspace.root());
    manager.save(1, model(1).contents());
    const auto steps = list_across(workspace.root(), moment, [&] {
      const Ending ending =
          attempt([&] { return manager.save(next_step, model(2).contents()).statistics; });
      CHECK((ending.succeeded() || !replaces_open_files()));
    });
    if (!steps) break;
    for (const StepInfo& info : *steps) {
      const bool lingers = info.status == StepStatus::abandoned && !replaces_open_files();
      CHECK((info.status == StepStatus::complete || lingers));
    }
  }
  CHECK(moment > 3);
}

TEST_CASE("no shard of a deleted step goes until the deletion has been synced", "[run]") {
  const Workspace workspace;
  const Path old_step = workspace.root() / "step-00000001";
  keeping_one(workspace.root()).save(1, model(1).contents());
  const std::size_t file_count = read_tree(*aio::native_os(), old_step).size();

  Manager failing = keeping_one(workspace.root(), [&](const Event& event) {
    const bool fails = event.call == Call::sync_directory && event.path == old_step;
    return fails ? Fate::fail(aio::Cause::other, EIO) : Fate{};
  });
  for (const unsigned step : {2U, 3U}) {
    CHECK_FALSE(failing.save(step, model(step).contents()).statistics.warnings.empty());
    REQUIRE(std::filesystem::exists(old_step));
    CHECK(read_tree(*aio::native_os(), old_step).size() == file_count);
  }
  CHECK(collect_garbage(workspace.root(), false).files.size() == file_count + 1); // a tombstone
  CHECK_FALSE(std::filesystem::exists(old_step));
}

TEST_CASE("the plane-coded scenario writes a block of codec 2", "[run]") {
  const Workspace workspace;
  scenario_named("plane-coded save").run({workspace.root(), small_io(watch_real_os())});
  std::set<int> codecs;
  for (const auto& [name, bytes] : workspace.tree()) {
    if (!name.ends_with(".shard")) continue;
    const std::string table = bytes.substr(bytes.size() - limits::page_bytes);
    for (std::size_t entry = 0; entry < 3; ++entry) codecs.insert(table[64 * entry + 24]);
  }
  CHECK(codecs == std::set{0, 2});
}

} // namespace
} // namespace dscheckpoint::testing
