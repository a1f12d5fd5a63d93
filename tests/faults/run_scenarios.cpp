// The operations on a run folder: retention, an upload to the mirror, and a restart.
#include "aio/paths.hpp"
#include "checkpoint/run/mirror.hpp"
#include "dscheckpoint/copy.hpp"
#include "faults/scenarios.hpp"
#include "faults/simulated_disk.hpp"

namespace dscheckpoint::testing {
namespace {

// Each generation is saved as the step of its number, and only the last is kept.
Manager manager_at(const Place& place) {
  return {place.root / "run",
          {.retention = {.keep_last = 1},
           .save = small_save(place.io, false),
           .on_warning = [](const std::string&) {}}};
}

Statistics save_step(const Place& place, unsigned generation) {
  return manager_at(place).save(generation, model(generation).contents()).statistics;
}

Holds judge_resumed(const Place& place) {
  unsigned restored = 0;
  manager_at(place).restore_latest(
      [&](std::uint64_t, const Reader& reader) { restored = read_generation(reader); });
  return judge(restored, old_generation);
}

Holds examine_run(const Place& place) {
  for (const StepInfo& info : list_run(place.root / "run", place.io)) {
    // Whatever has a manifest must be whole, and what is being deleted must not pass for damage.
    const unsigned found = generation_at(info.path, place.io);
    if (found != (info.status == StepStatus::complete ? info.step : 0)) {
      throw Wrong("a step is not what the list says");
    }
    if (info.step == old_generation && info.fault) throw Wrong("the old step is half deleted");
  }
  return judge_resumed(place);
}

// A job goes on from the latest step that it finds.
void resume_and_save(const Place& place, std::uint64_t step) {
  Manager manager = manager_at(place);
  manager.restore_latest([](std::uint64_t, const Reader&) {});
  manager.save(step, model(new_generation).contents());
}

// A shard that outlives its marker in a power cut looks like a step that has lost its manifest,
// and so is set aside.
void clear_superseded(const Place& place) {
  remove_superseded(place.root / "run", false, place.io);
}

Scenario rotating(std::string name, const Contents& old) {
  const auto disk = std::make_shared<SimulatedDisk>();
  manager_at({"/", small_io(disk)}).save(old_generation, old);
  return {.name = std::move(name),
          .start = read_tree(*disk, "/"),
          .run = [](const Place& place) { return save_step(place, new_generation); },
          .observe = examine_run,
          .run_again =
              [](const Place& place) {
                resume_and_save(place, new_generation);
                clear_superseded(place);
              },
          .spare_folder = "step-00000001"};
}

// The run has the new step, and its mirror the old one.
Scenario mirroring() {
  const auto disk = std::make_shared<SimulatedDisk>();
  const Place start{"/local", small_io(disk)};
  save_step(start, old_generation);
  copy_checkpoints("/local/run", "/run", {start.io});
  save_step(start, new_generation);
  const checkpoint::Launch launch{
      .id = "launch",
      .lineage = Reader("/local/run/step-00000002", start.io).manifest().run.value().lineage,
      .folder_mark = "mark",
      .has_committed = true};
  const auto run = [launch](const Place& place) {
    checkpoint::Mirror mirror(checkpoint::RunFolder(place.root / "local/run"),
                              {.retention = {.keep_last = 1}, .mirror = place.root / "run"});
    mirror.follow(launch);
    aio::Context context(place.io);
    return context
        .with_statistics([&] { return mirror.upload(context, new_generation), CopyResult{}; })
        .statistics;
  };
  return {.name = "upload to a mirror",
          .start = read_tree(*disk, "/"),
          .run = run,
          .observe = examine_run,
          .run_again =
              [run](const Place& place) {
                run(place);
                clear_superseded(place);
              },
          .spare_folder = "step-00000001",
          .survives_reads = true};
}

// A launch that has not resumed saves the run's only step again. At every moment the old save is
// whole in one of its two places, and a resume finds one of the two saves.
Scenario superseding() {
  const auto disk = std::make_shared<SimulatedDisk>();
  save_step({"/", small_io(disk)}, old_generation);
  const auto run = [](const Place& place) {
    return manager_at(place).save(old_generation, model(new_generation).contents()).statistics;
  };
  const auto observe = [](const Place& place) {
    const auto has_old = [&](const char* path) {
      return generation_at(place.root / path, place.io) == old_generation;
    };
    if (!has_old("run/step-00000001") && !has_old("run/_superseded-1-step-00000001")) {
      throw Wrong("the superseded step is gone");
    }
    return judge_resumed(place);
  };
  const auto run_again = [=](const Place& place) {
    judge_resumed(place) == Holds::after ? resume_and_save(place, old_generation)
                                         : void(run(place));
    const Path partial = place.root / "run/_superseded-2-step-00000001";
    aio::Context context(place.io);
    if (aio::status_if_present(context, partial))
      checkpoint::RunFolder::remove(context, partial, true);
  };
  return {.name = "save that supersedes a step",
          .start = read_tree(*disk, "/"),
          .run = run,
          .observe = observe,
          .run_again = run_again,
          .atomic = false, // a failed save leaves the old step where it has moved it
          .survives_reads = true};
}

} // namespace

std::vector<Scenario> run_scenarios() {
  return {rotating("Manager save with rotation", model(old_generation).contents()),
          rotating("rotation of sealed files", model(old_generation).sealed_contents()),
          mirroring(), superseding()};
}

} // namespace dscheckpoint::testing
