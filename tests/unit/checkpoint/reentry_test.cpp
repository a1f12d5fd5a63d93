// Calls that are made in the middle of other calls, as a Python signal handler makes them.
#include "unit/common.hpp"

#include <future>

namespace dscheckpoint::testing {
namespace {

// Zeros that the writer cannot have until `open` is set.
struct GatedSource final : Source {
  void read(std::uint64_t /*offset*/, std::span<std::byte> out) const override {
    gate.wait();
    std::ranges::fill(out, std::byte{0});
  }

  std::promise<void> open;
  std::shared_future<void> gate = open.get_future().share();
};

TEST_CASE("a save from on_wait and the call that it interrupts both commit",
          "[reentry][concurrent]") {
  const Scratch scratch;
  Model model;
  model.add_bytes("weight", 6000, 1);
  const auto source = std::make_shared<GatedSource>();
  const bool blocking = GENERATE(false, true);
  std::optional<Manager> manager;
  bool interrupted = false;
  const auto on_wait = [&] {
    if (std::exchange(interrupted, true)) return;
    source->open.set_value();
    blocking ? void(manager->save(9, model.contents))
             : void(manager->save_async(9, model.contents));
  };
  manager.emplace(scratch.path(), ManagerOptions{.background = {.on_wait = on_wait},
                                                 .on_warning = [](const std::string&) {}});
  const Contents gated{.tensors = {{"zeros", DType::u8, {page}, Data(source, 0, page)}}};
  manager->save_async(1, gated, {}, {"zeros"});
  std::size_t step_count = 3;
  SECTION("in wait") { --step_count; }
  SECTION("in save_async") { manager->save_async(2, model.contents); }
  SECTION("in save") { manager->save(2, model.contents); }
  manager->wait();
  CHECK(interrupted);
  const std::vector<StepInfo> steps = list_run(scratch.path());
  CHECK(steps.size() == step_count);
  for (const StepInfo& info : steps) CHECK(verify(info.path).ok());
  check_holds(manager->path_of(9), model);
}

TEST_CASE("a save in the middle of a blocking save commits too, even of the same step",
          "[reentry][concurrent]") {
  const Scratch scratch;
  Model model;
  model.add_bytes("weight", 6000, 1);
  const std::uint64_t inner_step = GENERATE(1U, 2U);
  const bool blocking = GENERATE(false, true);
  std::optional<Manager> manager;
  std::atomic<bool> interrupted = false;
  ManagerOptions options{.retention = {.keep_last = 1}, .save = small_blocks()};
  options.save.io.on_progress = [&](const Progress&) {
    if (interrupted.exchange(true)) return;
    blocking ? void(manager->save(inner_step, model.contents))
             : void(manager->save_async(inner_step, model.contents));
  };
  manager.emplace(scratch.path(), options);
  manager->save(1, model.contents);
  manager->wait();
  CHECK(list_run(scratch.path()).back().step == inner_step);
  check_holds(manager->path_of(inner_step), model);
}

} // namespace
} // namespace dscheckpoint::testing
