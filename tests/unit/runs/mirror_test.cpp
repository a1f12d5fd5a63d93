// A mirror that is held up. tests/python/runs/test_mirror.py has the rest.
#include "support/watched_os.hpp"
#include "unit/common.hpp"

#include <atomic>
#include <thread>

namespace dscheckpoint::testing {
namespace {

// No shard can be created in its mirror until the gate is open.
struct GatedRun {
  explicit GatedRun(const Retention& retention) {
    const auto os = std::make_shared<WatchedOs>();
    os->hook = [this](const Event& event) {
      if (event.call != Call::create || event.path.extension() != ".shard") return Fate{};
      const fs::path step = event.path.parent_path();
      if (step.parent_path() != mirror) return Fate{};
      if (arrivals.empty() || arrivals.back() != step) arrivals.push_back(step);
      is_held = true;
      while (!is_open) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      return Fate{};
    };
    ManagerOptions options{.retention = retention, .save = small_blocks(), .mirror = mirror};
    options.save.io.os = os;
    options.on_warning = [this](const std::string& message) { warnings += message; };
    manager.emplace(root, options);
  }
  GatedRun(const GatedRun&) = delete;
  GatedRun& operator=(const GatedRun&) = delete;
  ~GatedRun() { is_open = true; }

  void save_through(std::uint64_t last) {
    for (std::uint64_t step = 1; step <= last; ++step) {
      Model model;
      model.add_bytes("weight", 6000, step);
      manager->save(step, model.contents);
      while (!is_held) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

  static std::string listed(const fs::path& run) {
    std::string steps;
    for (const StepInfo& info : list_run(run)) {
      if (info.status == StepStatus::complete) steps += std::to_string(info.step);
    }
    return steps;
  }

  Scratch scratch;
  fs::path root = scratch / "run";
  fs::path mirror = scratch / "mirror";
  std::atomic<bool> is_held = false;
  std::atomic<bool> is_open = false;
  std::vector<fs::path> arrivals;
  std::string warnings;
  std::optional<Manager> manager;
};

TEST_CASE("A stalled mirror holds back no save, and then takes the latest step first",
          "[mirror][concurrent]") {
  GatedRun run({.keep_last = 2, .keep_every = 3});
  run.save_through(8);
  CHECK(GatedRun::listed(run.root) == "13678"); // step 1 is being read
  CHECK(!run.manager->mirrored_step());
  CHECK(run.warnings.find("is behind") != std::string::npos);
  run.is_open = true;
  run.manager->wait_for_mirror();
  std::string order;
  for (const fs::path& step : run.arrivals) order += step.string().back();
  CHECK(order == "18376");
  CHECK(run.manager->mirrored_step() == 8);
  CHECK(GatedRun::listed(run.root) == "3678");
  CHECK(GatedRun::listed(run.mirror) == "3678");
}

TEST_CASE("A Manager's destructor waits for its mirror", "[mirror][concurrent]") {
  GatedRun run({});
  run.save_through(3);
  run.is_open = true;
  run.manager.reset();
  CHECK(GatedRun::listed(run.mirror) == "123");
}

} // namespace
} // namespace dscheckpoint::testing
