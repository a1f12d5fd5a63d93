// Two fresh jobs of different runs that start on one empty mirror at the same time.
#include "checkpoint/run/mirror.hpp"
#include "faults/scenarios.hpp"
#include "support/catch.hpp"

#include <future>

namespace dscheckpoint::testing {
namespace {

// A job whose folder holds one step. Its takeover and upload run on a thread, which pauses before
// its call number `pause_at` to the mirror.
class MirroringJob {
public:
  MirroringJob(const Path& root, const char* name, unsigned step, unsigned pause_at) {
    std::future<void> paused = paused_.get_future();
    ending_ = std::async(std::launch::async, [=, this] {
      const Path mirror_path = root / "mirror";
      std::atomic<unsigned> call_count = 0;
      const auto os = watch_real_os([&](const Event& event) {
        const bool counts = event.call == Call::list || event.call == Call::rename ||
                            event.call == Call::remove || event.call == Call::sync;
        if (counts && event.path.string().starts_with(mirror_path.string()) &&
            call_count++ == pause_at) {
          has_paused = true;
          paused_.set_value();
          resumed_.get_future().wait();
        }
        return Fate{};
      });
      const Ending ending = attempt([&] {
        checkpoint::Mirror mirror(checkpoint::RunFolder(store::Place(root / name)),
                                  {.mirror = mirror_path}, nullptr);
        mirror.follow({.id = name, .folder_mark = name});
        aio::Context context(small_io(os));
        mirror.take_over(context);
        mirror.upload(context, step);
        return Statistics{};
      });
      if (!has_paused) paused_.set_value();
      return ending;
    });
    paused.wait();
  }

  Ending finish() {
    resumed_.set_value();
    return ending_.get();
  }

  std::atomic<bool> has_paused = false;

private:
  std::promise<void> paused_;
  std::promise<void> resumed_;
  std::future<Ending> ending_;
};

TEST_CASE("of two fresh jobs on one empty mirror, only one leaves a step there", "[run]") {
  const unsigned other_step = GENERATE(1U, 2U);
  const Workspace workspace;
  const Path& root = workspace.root();
  const SaveOptions options = small_save(small_io(watch_real_os()), false);
  Manager(root / "one", {.save = options}).save(1, model(1).contents());
  Manager(root / "other", {.save = options}).save(other_step, model(2).contents());
  const Tree start = workspace.tree();
  for (unsigned first = 0, is_last = 0; is_last == 0; ++first) {
    for (unsigned second = 0, is_over = 0; is_over == 0; ++second) {
      INFO("paused at calls " << first << " and " << second);
      workspace.reset(start);
      MirroringJob one(root, "one", 1, first);
      MirroringJob other(root, "other", other_step, second);
      is_last = one.has_paused ? 0 : 1;
      is_over = other.has_paused ? 0 : 1;
      const Ending ones = one.finish();
      const Ending others = other.finish();
      INFO(ones.describe() << "; " << others.describe());
      REQUIRE_FALSE((ones.succeeded() && others.succeeded()));
      std::vector<StepInfo> steps = list_run(root / "mirror");
      std::erase_if(steps,
                    [](const StepInfo& step) { return step.status != StepStatus::complete; });
      REQUIRE(steps.size() <= 1);
      if (!ones.succeeded() && !others.succeeded()) continue;
      REQUIRE(steps.size() == 1);
      CHECK(steps[0].owned);
      CHECK(generation_at(steps[0].path, options.io) == (ones.succeeded() ? 1U : 2U));
    }
  }
}

} // namespace
} // namespace dscheckpoint::testing
