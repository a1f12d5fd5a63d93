// The operations on a run folder: retention, an upload to the mirror, a restart, an adapter's fetch
// and deletion, the acceptance of an edit, and pruning.
#include "aio/paths.hpp"
#include "checkpoint/repair/edits.hpp"
#include "checkpoint/run/framework_run.hpp"
#include "checkpoint/run/step_copy.hpp"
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
    checkpoint::Mirror mirror(checkpoint::RunFolder(store::Place(place.root / "local/run")),
                              {.retention = {.keep_last = 1}, .mirror = place.root / "run"},
                              nullptr);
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
      checkpoint::RunFolder::remove(context, store::Place(partial), true);
  };
  return {.name = "save that supersedes a step",
          .start = read_tree(*disk, "/"),
          .run = run,
          .observe = observe,
          .run_again = run_again,
          .atomic = false, // a failed save leaves the old step where it has moved it
          .survives_reads = true};
}

checkpoint::FrameworkRun trainer_at(const Place& place) {
  return {place.root / "run",
          "checkpoint-",
          {.retention = {.keep_last = 1},
           .save = small_save(place.io, false),
           .on_warning = [](const std::string&) {}}};
}

// Saves as an adapter does, but deletes nothing.
void save_trainer_steps(const Place& place, std::initializer_list<unsigned> generations) {
  checkpoint::FrameworkRun run = trainer_at(place);
  for (const unsigned generation : generations) {
    SaveOptions options = small_save(place.io, false);
    options.run = run.prepare(generation);
    save(model(generation).sealed_contents(), run.run().folder().path_of(generation), options);
    run.note_committed({});
  }
}

void sync_run(const Place& place) {
  aio::Context context(place.io);
  aio::sync_directory(context, place.root / "run");
}

// The framework takes any folder with a step's name for a whole step.
bool has_whole_step(const Place& place, unsigned generation) {
  const Path path = place.root / "run" / ("checkpoint-" + std::to_string(generation));
  aio::Context context(place.io);
  if (!aio::status_if_present(context, path)) return false;
  if (generation_at(path, place.io) != generation ||
      !aio::status_if_present(context, path / "tensors/weight.bin")) {
    throw Wrong("a folder with a step's name is not a whole step");
  }
  return true;
}

// The run's folder is empty, and an adapter resumes the step that its mirror has.
Scenario fetching() {
  const auto disk = std::make_shared<SimulatedDisk>();
  save_trainer_steps({"/remote", small_io(disk)}, {new_generation});
  write_tree(*disk, "/", {{"run/", ""}});
  const auto run = [](const Place& place) {
    aio::Context context(place.io);
    const checkpoint::RunFolder mirror(store::Place(place.root / "remote/run"),
                                       checkpoint::namings[1]);
    return context
        .with_statistics([&] {
          const std::vector<checkpoint::Step> steps = mirror.list(context);
          if (steps.at(0).fault) throw Error(*steps[0].fault);
          checkpoint::fetch_step(context, steps[0], trainer_at(place).run().folder());
          return CopyResult{};
        })
        .statistics;
  };
  const auto observe = [](const Place& place) {
    if (!has_whole_step(place, new_generation)) return Holds::before;
    if (!list_run(place.root / "run", place.io).at(0).owned) throw Wrong("the run's mark is lost");
    return Holds::after;
  };
  return {.name = "fetch from a mirror",
          .start = read_tree(*disk, "/"),
          .run = run,
          .observe = observe,
          .run_again =
              [=](const Place& place) {
                observe(place) == Holds::before ? void(run(place)) : sync_run(place);
                // The adapters do this if a file still has its own name as well.
                static_cast<void>(repair(place.root / "run/checkpoint-2", {.io = place.io}));
                collect_garbage(place.root / "run", false, place.io);
              },
          .survives_reads = true,
          .needs_every_sync = false};
}

// An adapter's retention deletes the older of two steps, with a file of the user's in it.
Scenario deleting_folder() {
  const auto disk = std::make_shared<SimulatedDisk>();
  save_trainer_steps({"/", small_io(disk)}, {old_generation, new_generation});
  write_tree(*disk, "/run/checkpoint-1", {{"notes.txt", "the user's"}});
  const auto run = [](const Place& place) {
    aio::Context context(place.io);
    return context
        .with_statistics([&] {
          checkpoint::RunFolder::remove(context, store::Place(place.root / "run/checkpoint-1"),
                                        true);
          return CopyResult{};
        })
        .statistics;
  };
  const auto observe = [](const Place& place) {
    if (!has_whole_step(place, new_generation)) throw Wrong("the latest step is gone");
    return has_whole_step(place, old_generation) ? Holds::before : Holds::after;
  };
  return {.name = "deletion of a framework's folder",
          .start = read_tree(*disk, "/"),
          .run = run,
          .observe = observe,
          .run_again =
              [=](const Place& place) {
                observe(place) == Holds::before ? void(run(place)) : sync_run(place);
                collect_garbage(place.root / "run", false, place.io);
              },
          .has_tensors = false,
          .uses_queue = false,
          .only_deletes = true};
}

// `seal --force` saves a checkpoint again, with the edited content of a sealed file.
Scenario accepting_edit() {
  constexpr std::string_view edited = "edited by the user";
  const auto disk = std::make_shared<SimulatedDisk>();
  Contents contents = model(old_generation).contents();
  const std::string notes = "as it was saved";
  contents.files.push_back({.path = "notes", .data = {notes.data(), notes.size()}, .sealed = true});
  save(contents, "/checkpoint", small_save(small_io(disk), false));
  Tree start = read_tree(*disk, "/");
  start.at("checkpoint/notes") = edited;
  const auto run = [](const Place& place) {
    aio::Context context(place.io);
    return context
        .with_statistics([&] {
          return checkpoint::accept_edits(context, store::Place(place.root / "checkpoint"), {})
              .value_or(SaveResult{});
        })
        .statistics;
  };
  const auto observe = [=](const Place& place) {
    const Path path = place.root / "checkpoint";
    const Tree tree = read_tree(*place.io.os, place.root);
    const auto is_edit = [&](const auto& file) { return file.second == edited; };
    if (std::ranges::none_of(tree, is_edit)) throw Wrong("the edit is gone");
    if (read_generation(Reader(path, place.io)) != old_generation) throw Wrong("other tensors");
    if (tree.at("checkpoint/manifest.json") == start.at("checkpoint/manifest.json")) {
      aio::Context context(place.io);
      if (!attempt([&] {
             return checkpoint::refuse_edited(context, store::Place(path)), Statistics{};
           }).error) {
        throw Wrong("a resume would take the edit for damage");
      }
      const auto again = std::make_shared<SimulatedDisk>();
      write_tree(*again, "/", tree);
      run({"/", small_io(again)});
      if (read_tree(*again, "/").at("checkpoint/notes") != edited) throw Wrong("a retry lost it");
      return Holds::before;
    }
    if (!verify(path, place.io).ok()) throw Wrong("the new checkpoint is damaged");
    return tree.contains("checkpoint/notes") ? Holds::after : Holds::unpublished;
  };
  return {.name = "acceptance of an edit",
          .start = start,
          .run = run,
          .observe = observe,
          .atomic = false, // after a commit, running it again finds no edit and so clears nothing
          .survives_reads = true,
          .needs_every_sync = false,
          .counts_all_transfers = false};
}

// The older of two steps loses a tensor. It has a sealed file, which the rewrite must keep.
Scenario pruning() {
  const auto disk = std::make_shared<SimulatedDisk>();
  const std::string moments = "the optimizer's state";
  Manager manager("/run", {.save = small_save(small_io(disk), false)});
  Contents old = model(old_generation).sealed_contents();
  old.add("moments", DType::u8, {moments.size()}, moments);
  manager.save(old_generation, old);
  Contents latest;
  latest.add("moments", DType::u8, {moments.size()}, moments);
  manager.save(new_generation, latest);
  const auto run = [](const Place& place) {
    const PruneResult result = prune_run(place.root / "run", {{"moments"}, 1}, false, place.io);
    if (!result.faults.empty()) throw Error(result.faults);
    return result.statistics;
  };
  const auto observe = [](const Place& place) {
    const std::vector<StepInfo> steps = list_run(place.root / "run", place.io);
    if (steps.size() != 2 || !steps[0].owned ||
        generation_at(steps[0].path, place.io) != old_generation) {
      throw Wrong("the step has lost its place or its weights");
    }
    const bool is_pruned = !steps[0].pruned.empty();
    if (is_pruned != (Reader(steps[0].path, place.io).find("moments") == nullptr)) {
      throw Wrong("the step does not say what it holds");
    }
    const bool is_published = read_tree(*place.io.os, steps[0].path).contains("tensors/weight.bin");
    return !is_pruned ? Holds::before : is_published ? Holds::after : Holds::unpublished;
  };
  return {.name = "pruning",
          .start = read_tree(*disk, "/"),
          .run = run,
          .observe = observe,
          .atomic = false, // after a commit, running it again finds nothing to do
          .survives_reads = true,
          .needs_every_sync = false,
          .counts_all_transfers = false};
}

} // namespace

std::vector<Scenario> run_scenarios() {
  return {rotating("Manager save with rotation", model(old_generation).contents()),
          rotating("rotation of sealed files", model(old_generation).sealed_contents()),
          mirroring(),
          superseding(),
          fetching(),
          deleting_folder(),
          accepting_edit(),
          pruning()};
}

} // namespace dscheckpoint::testing
