// Resuming beside a writer, steps that cannot be read, and what a save costs in a long run.
#include "faults/scenarios.hpp"
#include "support/catch.hpp"

#include <atomic>
#include <cerrno>

namespace dscheckpoint::testing {
namespace {

struct WatchedRun {
  Manager manager(const Retention& retention, const WatchedOs::Hook& hook = {}) {
    return {workspace.root(),
            {.retention = retention,
             .save = small_save(small_io(watch_real_os(hook)), false),
             .on_warning = [this](const std::string& message) { warnings.push_back(message); }}};
  }

  std::optional<std::uint64_t> resume(const WatchedOs::Hook& hook = {}) {
    return manager({}, hook).restore_latest(
        [&](std::uint64_t, const Reader& reader) { generation = read_generation(reader); });
  }

  Workspace workspace;
  std::vector<std::string> warnings;
  unsigned generation = 0;
};

WatchedOs::Hook failing_in(const Path& folder) {
  return [folder](const Event& event) {
    return event.path.parent_path() == folder ? Fate::fail(aio::Cause::other, EIO) : Fate{};
  };
}

TEST_CASE("a resume gets the latest step, at whatever moments a writer rotates", "[run]") {
  if (!replaces_open_files()) {
    WARN("skipped: a reader holds up the writer on this system");
    return;
  }
  const bool same_step = GENERATE(false, true);
  const unsigned gap = GENERATE(1U, 3U, 7U, 1000U); // between the writer's two saves, in calls
  WatchedRun run;
  unsigned moment = 0;
  for (unsigned save_count = 1; save_count > 0; ++moment) {
    INFO("call " << moment);
    run.workspace.reset({});
    // Step 0 stays, and a resume that loses track of the others would go back to it.
    Manager writer = run.manager({.keep_last = 1, .keep_every = 100});
    writer.save(0, model(1).contents());
    writer.save(1, model(2).contents());
    std::mutex mutex;
    unsigned call_count = 0;
    save_count = 0;
    const auto step = run.resume([&](const Event&) {
      const std::lock_guard lock(mutex);
      if (call_count == moment || call_count == moment + gap) {
        ++save_count;
        writer.save(same_step ? 1 : 1 + save_count, model(3).contents());
      }
      ++call_count;
      return Fate{};
    });
    CHECK(step >= 1U);
    CHECK(run.generation >= 2);
    CHECK(run.warnings == std::vector<std::string>{});
  }
  CHECK(moment > 20);
}

TEST_CASE("an old step that cannot be read is a warning, and the run goes on", "[run]") {
  WatchedRun run;
  run.manager({}).save(1, model(1).contents());
  const WatchedOs::Hook hook = failing_in(run.workspace.root() / "step-00000001");
  Manager manager = run.manager({.keep_last = 1}, hook);
  for (const unsigned step : {2U, 3U}) {
    const Statistics statistics = manager.save(step, model(step).contents()).statistics;
    CHECK(statistics.warnings.at(0).starts_with("step 1 cannot be read"));
  }
  CHECK(attempt([&] { return manager.save(1, model(2).contents()).statistics; }).error);
  CHECK(list_run(run.workspace.root(), small_io(watch_real_os(hook))).back().status ==
        StepStatus::unreadable);
  CHECK(run.resume(hook) == 3U);
  CHECK(run.warnings.at(0).starts_with("passing over step 1"));
  CHECK(generation_at(manager.path_of(1), small_io(watch_real_os())) == 1);
}

TEST_CASE("the newest step stops a resume while it cannot be read, and keeps its place", "[run]") {
  WatchedRun run;
  Manager first = run.manager({.keep_last = 1, .keep_every = 100});
  for (const unsigned step : {0U, 1U, 2U, 3U}) first.save(step, model(1).contents());
  const WatchedOs::Hook hook = failing_in(first.path_of(3));
  const Ending ending = attempt([&] { return run.resume(hook), Statistics{}; });
  REQUIRE(ending.error);
  CHECK(ending.error->fault().os_code == EIO);

  run.manager({}, hook).save(4, model(2).contents());
  CHECK(run.resume() == 4U); // now that step 3 can be read again
}

TEST_CASE("a save makes no more calls in a run of many steps than in one of few", "[run]") {
  WatchedRun run;
  std::atomic<unsigned> call_count = 0;
  const std::uint64_t keep_last = GENERATE(0U, 100U);
  Manager manager =
      run.manager({.keep_last = keep_last}, [&](const Event&) { return ++call_count, Fate{}; });
  std::vector<unsigned> counts;
  for (unsigned step = 0; step < 200; ++step) {
    call_count = 0;
    manager.save(step, {});
    counts.push_back(call_count);
  }
  CHECK(counts[199] < 2 * counts[30]); // with a deletion, and the checks before it
  CHECK(counts[199] <= counts[110]);
}

} // namespace
} // namespace dscheckpoint::testing
