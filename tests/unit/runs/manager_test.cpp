// The Manager: retention, resuming, and what it may and may not delete.
#include "support/watched_os.hpp"
#include "unit/common.hpp"

#include <cmath>

namespace dscheckpoint::testing {
namespace {

using Steps = std::vector<std::uint64_t>;

Model model_of_step(std::uint64_t step) {
  Model model;
  model.add_bytes("weight", 6000, step);
  return model;
}

// A run folder and a Manager for it, as one process of a training run has them.
struct TrainingRun {
  explicit TrainingRun(const Retention& retention = {}) { restart(retention); }

  void restart(const Retention& retention) {
    ManagerOptions options{.retention = retention, .save = small_blocks()};
    options.save.io.os = os;
    options.on_warning = [this](const std::string& message) { warnings.push_back(message); };
    manager = std::make_unique<Manager>(root, options);
  }

  void save(const Steps& steps, std::optional<double> metric = {}) const {
    for (const std::uint64_t step : steps)
      manager->save(step, model_of_step(step).contents, metric);
  }

  [[nodiscard]] std::optional<std::uint64_t> restore() const {
    return manager->restore_latest([](std::uint64_t step, const Reader& reader) {
      const std::string loaded = load_tensor(reader, "weight", 6000);
      CHECK(same(loaded, random_bytes(6000, step)));
    });
  }

  [[nodiscard]] Steps listed() const { // without those that were set aside
    Steps steps;
    for (const StepInfo& info : list_run(root)) {
      if (info.path == at(info.step)) steps.push_back(info.step);
    }
    return steps;
  }

  [[nodiscard]] fs::path at(std::uint64_t step) const { return manager->path_of(step); }
  [[nodiscard]] fs::path shard(std::uint64_t step) const {
    return at(step) / Reader(at(step)).manifest().shards.at(0).name;
  }
  // Leaves what a kill just before the step's commit would have.
  void uncommit(std::uint64_t step) const {
    fs::rename(at(step) / "manifest.json",
               at(step) / (Reader(at(step)).manifest().id + ".pending"));
  }

  Scratch scratch;
  fs::path root = scratch / "run";
  std::shared_ptr<WatchedOs> os = std::make_shared<WatchedOs>();
  std::vector<std::string> warnings;
  std::unique_ptr<Manager> manager;
};

void flip_byte_at(const fs::path& file, std::size_t offset) {
  std::string bytes = read_file(file);
  bytes.at(offset) ^= 1;
  write_file(file, bytes);
}

} // namespace

TEST_CASE("each retention rule keeps its checkpoints, and the rest go", "[manager]") {
  using Case = std::pair<Retention, Steps>;
  const auto [rules, kept] = GENERATE(
      Case{{}, {1, 2, 3, 4, 5, 6, 7}}, Case{{.keep_last = 2}, {6, 7}},
      Case{{.keep_last = 1, .keep_every = 3}, {3, 6, 7}},
      Case{{.keep_last = 1, .keep_best = 2}, {2, 5, 7}},
      Case{{.keep_last = 1, .keep_every = 6, .keep_best = 1, .higher_is_better = true}, {4, 6, 7}});
  const std::vector<std::optional<double>> metrics{NAN, -0.5, {}, INFINITY, 0.25, 0.25, 3};
  TrainingRun run(rules);
  for (std::uint64_t step = 1; step <= 7; ++step) {
    run.save({step}, metrics[step - 1]);
    if (step == 5) run.restart(rules); // the metrics must come back from the manifests
  }
  CHECK(run.listed() == kept);
  CHECK(names_in(run.root).size() == kept.size() + 1); // and the run's marker
  for (const std::uint64_t step : kept) check_holds(run.at(step), model_of_step(step));
}

TEST_CASE("rules that would keep everything anyway are refused", "[manager]") {
  CHECK(mentions(error_of([] { const TrainingRun run({.keep_every = 5}); }), "keep_last"));
  CHECK(mentions(error_of([] { const TrainingRun run({.keep_best = 1}); }), "keep_last"));
}

TEST_CASE("the latest is the last one saved, whatever its number and the files' times",
          "[manager]") {
  TrainingRun run({.keep_last = 2});
  run.save({600, 700});
  const auto future = fs::file_time_type::clock::now() + std::chrono::hours(1000);
  std::error_code refusal; // MinGW cannot set a folder's time
  fs::last_write_time(run.at(600), future, refusal);
  fs::last_write_time(run.at(600) / "manifest.json", future);
  run.restart({.keep_last = 2});
  run.save({100});
  CHECK(run.listed() == Steps{600, 700, 100});
  CHECK(run.restore() == 100);
  run.save({700});
  CHECK(run.listed() == Steps{600, 100, 700});
  CHECK(names_in(run.at(700)) == committed_names(run.at(700)));
}

TEST_CASE("the only checkpoint stays while the next save runs, and if it fails",
          "[manager][concurrent]") {
  TrainingRun run({.keep_last = 1});
  run.save({1});
  const Model next = model_of_step(2);
  const PendingSave pending = run.manager->save_async(2, next.contents, {}, {"weight"});
  while (!fs::exists(run.at(2)) || list_run(run.root).back().status != StepStatus::in_progress) {}
  CHECK(collect_garbage(run.root, false).files.empty());
  check_holds(run.at(1), model_of_step(1));
  pending.cancel("given up");
  CHECK(mentions(error_of([&] { run.manager->wait(); }), "given up"));

  run.os->refuse(Call::sync, EIO);
  run.manager->save_async(2, next.contents);
  CHECK(error_of([&] { run.save({3}); }).fault().os_code == EIO);
  CHECK(run.listed() == Steps{1});
  run.os->refuse(Call::sync, 0);
  run.manager->save_async(4, model_of_step(4).contents);
  CHECK(run.restore() == 4);
  CHECK(run.listed() == Steps{4});
}

TEST_CASE("resuming gives nothing only if nothing was ever committed", "[manager]") {
  const TrainingRun run;
  CHECK_FALSE(run.restore());
  CHECK_FALSE(fs::exists(run.root));
  run.save({1, 2});
  run.uncommit(2);
  SECTION("all killed") {
    run.uncommit(1);
    CHECK_FALSE(run.restore());
  }
  SECTION("the rest damaged") {
    flip_byte_at(run.shard(1), page);
    const Error error = error_of([&] { static_cast<void>(run.restore()); });
    CHECK(error.kind() == ErrorKind::damaged);
    CHECK(mentions(error, "every checkpoint of this run is damaged"));
  }
}

TEST_CASE("resuming passes over a killed or damaged step, which can then be saved again",
          "[manager]") {
  TrainingRun run({.keep_last = 2});
  run.save({1, 2});
  StepStatus status = StepStatus::damaged;
  SECTION("killed") {
    run.uncommit(2);
    status = StepStatus::abandoned;
  }
  SECTION("a flipped bit") {
    flip_byte_at(run.shard(2), page);
    status = StepStatus::complete; // only reading shows it
  }
  SECTION("a short shard") { fs::resize_file(run.shard(2), page); }
  SECTION("a lost shard") { fs::remove(run.shard(2)); }
  SECTION("a damaged manifest") { flip_byte_at(run.at(2) / "manifest.json", 100); }
  SECTION("a lost manifest") { fs::remove(run.at(2) / "manifest.json"); }
  run.restart({.keep_last = 2});
  CHECK(list_run(run.root).back().status == status);
  CHECK(run.restore() == 1);
  REQUIRE(run.warnings.size() == 1);
  CHECK(run.warnings[0].starts_with("passing over step 2"));

  run.save({3});
  check_holds(run.at(1), model_of_step(1)); // step 2 does not count as one of the two
  run.save({2});
  CHECK(run.listed() == Steps{3, 2});
  CHECK(run.restore() == 2);
  CHECK(names_in(run.at(2)) == committed_names(run.at(2)));
  CHECK(fs::exists(run.root / "_superseded-1-step-00000002") == (status != StepStatus::abandoned));
  CHECK(remove_superseded(run.root, false).statistics.warnings.empty());
  CHECK(names_in(run.root).size() == 3); // with the run's mark
}

TEST_CASE("a failure that is not damage stops the resume, so that no progress is lost",
          "[manager]") {
  const TrainingRun run;
  run.save({1, 2});
  Steps tried;
  const auto load = [&](std::uint64_t step, const Reader&) {
    tried.push_back(step);
    throw Error(ErrorKind::io, "the mount is away");
  };
  CHECK(error_of([&] { run.manager->restore_latest(load); }).kind() == ErrorKind::io);
  CHECK(tried == Steps{2});
}

TEST_CASE("a user's files, copies and links in the run folder are never deleted", "[manager]") {
  const TrainingRun run({.keep_last = 1});
  const TrainingRun other;
  other.save({50, 60});
  run.save({1});
  fs::copy(run.at(1), run.root / "best");
  fs::copy(run.at(1), run.at(40));
  fs::copy(other.at(50), run.at(50));
  if (!try_symlink(other.at(60), run.at(60))) fs::copy(other.at(60), run.at(60));
  save(model_of_step(70).contents, run.at(70));
  write_file(run.root / "log.txt", "mine");
  write_file(run.at(1) / "notes.txt", "mine too");

  run.save({2, 3});
  CHECK(collect_garbage(run.root, false).files.empty());
  CHECK(run.restore() == 3);
  CHECK_FALSE(fs::exists(run.at(2)));
  CHECK(names_in(run.at(1)) == Names{"notes.txt"});
  CHECK(read_file(run.root / "log.txt") == "mine");
  for (const StepInfo& info : list_run(run.root)) CHECK(info.owned == (info.step == 3));
  for (const std::uint64_t step : Steps{40, 50, 60, 70}) {
    CHECK(error_of([&] { run.save({step}); }).kind() == ErrorKind::exists);
    check_holds(run.at(step), model_of_step(step == 40 ? 1 : step));
  }
  check_holds(run.root / "best", model_of_step(1));

  fs::resize_file(run.shard(50), page); // as while it is being copied in
  CHECK(error_of([&] { run.save({50}); }).kind() == ErrorKind::exists);
}

TEST_CASE("a step that was moved away and linked back is resumed, and never deleted", "[manager]") {
  TrainingRun run({.keep_last = 2});
  run.save({1, 2});
  const fs::path moved = run.scratch / "moved";
  fs::rename(run.at(2), moved);
  if (!try_symlink(moved, run.at(2))) return;
  CHECK(run.restore() == 2);
  CHECK(run.warnings.empty());

  fs::rename(moved, run.scratch / "unmounted");
  CHECK(run.restore() == 1);
  CHECK(run.warnings.at(0).starts_with("passing over step 2"));
  run.restart({.keep_last = 1});
  run.save({3});
  fs::rename(run.scratch / "unmounted", moved);
  CHECK(run.restore() == 3);
  run.save({4});
  CHECK(run.listed() == Steps{2, 4});
}

TEST_CASE("a resume says so when it passes over a sound step with a higher number", "[manager]") {
  TrainingRun run;
  run.save({5});
  SECTION("that was saved earlier") { run.save({50, 5}); }
  SECTION("that was copied in") { fs::copy(run.at(5), run.at(50)); }
  CHECK(run.restore() == 5);
  REQUIRE(run.warnings.size() == 1);
  CHECK(run.warnings[0].starts_with("passing over step 50"));
}

TEST_CASE("a step that is saved again keeps its metric, unless it is given another", "[manager]") {
  const TrainingRun run({.keep_last = 1, .keep_best = 1});
  run.save({10}, 0.1);
  run.save({10});
  run.save({20}, 0.9);
  CHECK(run.listed() == Steps{10, 20});
  run.save({10}, 1.5);
  run.save({30});
  CHECK(run.listed() == Steps{20, 30});
}

TEST_CASE("a rotated step that holds a user's file is no step", "[manager]") {
  const TrainingRun run({.keep_last = 1});
  run.save({1});
  write_file(run.at(1) / "notes.txt", "mine");
  run.save({2});
  CHECK(run.listed() == Steps{2});
  CHECK(run.restore() == 2);
  CHECK(run.warnings.empty());
}

TEST_CASE("a launch that does not resume keeps the steps that it supersedes", "[manager]") {
  TrainingRun run;
  run.save({99'000, 100'000});
  run.restart({.keep_last = 1});
  const Statistics first = run.manager->save(10, model_of_step(10).contents).statistics;
  REQUIRE(first.warnings.size() == 1);
  CHECK(first.warnings[0].find("up to step 100000") != std::string::npos);
  run.save({20, 200'000});
  CHECK(run.listed() == Steps{99'000, 100'000, 200'000});
  for (const bool dry_run : {true, false}) {
    CHECK(remove_superseded(run.root, dry_run).files.size() == 2);
    CHECK(fs::exists(run.at(99'000)) == dry_run);
  }
  CHECK(run.restore() == 200'000);
}

TEST_CASE("a Manager for every save keeps a short lineage, and all its ancestors", "[manager]") {
  TrainingRun run;
  for (std::uint64_t step = 1; step <= 40; ++step) {
    run.restart({.keep_last = 1, .keep_every = 15});
    run.save({step});
  }
  CHECK(run.listed() == Steps{15, 30, 40});
  CHECK(Reader(run.at(40)).manifest().run.value().lineage.size() < 20);
  CHECK(remove_superseded(run.root, true).files.empty());
}

TEST_CASE("a save that is under way when its run is taken over does not commit",
          "[manager][concurrent]") {
  const TrainingRun run({.keep_last = 1});
  run.save({1});
  const Model late = model_of_step(3);
  const PendingSave pending = run.manager->save_async(3, late.contents, {}, {"weight"});
  while (!fs::exists(run.at(3)) || list_run(run.root).back().status != StepStatus::in_progress) {}
  Manager(run.root).save(2, model_of_step(2).contents);
  pending.fence();
  CHECK(mentions(error_of([&] { static_cast<void>(pending.wait()); }), "taken this run over"));
  CHECK(run.listed() == Steps{1, 2});
  CHECK(mentions(error_of([&] { run.save({4}); }), "taken this run over"));
}

TEST_CASE("the list gives what each step was saved with", "[manager]") {
  const TrainingRun run;
  const SaveResult saved = run.manager->save(123, model_of_step(1).contents, 0.1);
  const StepInfo info = list_run(run.root).at(0);
  CHECK(info.path == run.root / "step-00000123");
  CHECK(info.metric == 0.1);
  CHECK(info.stored_bytes == saved.stored_bytes);
  CHECK(info.stored_bytes ==
        fs::file_size(run.shard(123)) + fs::file_size(info.path / "manifest.json"));
}

TEST_CASE("garbage collection removes killed saves, and leaves damaged checkpoints", "[manager]") {
  const TrainingRun run;
  run.save({1, 2, 3});
  const std::uint64_t size = list_run(run.root).at(1).stored_bytes;
  run.uncommit(2);
  fs::remove(run.at(3) / "manifest.json");
  for (const bool dry_run : {true, false}) {
    const Garbage garbage = collect_garbage(run.root, dry_run);
    CHECK(garbage.files.size() == 2);
    CHECK(garbage.size_bytes == size);
    CHECK(fs::exists(run.at(2)) == dry_run);
  }
  CHECK(names_in(run.at(3)).size() == 1);
  check_holds(run.at(1), model_of_step(1));
}

} // namespace dscheckpoint::testing
