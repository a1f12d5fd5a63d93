// Saves by a group, with threads for ranks on one simulated disk: each rank's faults, its death,
// power cuts, late files and lying locks.
#include "faults/injector.hpp"
#include "faults/models.hpp"
#include "faults/scenarios.hpp"
#include "faults/simulated_disk.hpp"
#include "support/catch.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>

namespace dscheckpoint::testing {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds hasty(80);
constexpr milliseconds patient(20'000);
const Path group_path = "/ckpt";

using Disk = std::shared_ptr<SimulatedDisk>;
using RankHook = std::function<Fate(std::uint32_t rank, const Event&)>;
using Endings = std::array<Ending, rank_count>;

struct Launch {
  unsigned generation = 2;
  std::string job = "the job";
  milliseconds timeout = patient;
  RankHook hook;
  std::function<void()> on_success;
};

Endings launch_ranks(const Disk& disk, const Launch& launch) {
  Endings endings;
  std::vector<std::thread> threads;
  for (std::uint32_t rank = 0; rank < rank_count; ++rank) {
    threads.emplace_back([&, rank] {
      const auto os = watch_os(disk, [&](const Event& event) {
        return launch.hook ? launch.hook(rank, event) : Fate{};
      });
      SaveOptions options = small_save(small_io(os), true);
      options.io.threads = 1;
      if (launch.generation == 2) options.most_listed_pieces = 0; // the others list their pieces
      options.group = std::make_shared<Group>(rank, rank_count, launch.job, launch.timeout);
      Ending& ending = endings[rank];
      ending = attempt([&] {
        return save(model(launch.generation).part_of(rank), group_path, options).statistics;
      });
      if (ending.succeeded() && launch.on_success) launch.on_success();
      if (!os->misuses().empty()) ending.wrong = os->misuses().front();
    });
  }
  for (std::thread& thread : threads) thread.join();
  return endings;
}

bool any_succeeded(const Endings& endings) {
  return std::ranges::any_of(endings, &Ending::succeeded);
}

bool any_says(const Endings& endings, std::string_view words) {
  return std::ranges::any_of(endings, [&](const Ending& ending) {
    return ending.error && std::string_view(ending.error->what()).find(words) != std::string::npos;
  });
}

bool any_warned(const Endings& endings) {
  return std::ranges::any_of(endings, [](const Ending& ending) {
    const Statistics* statistics = ending.error ? ending.error->statistics() : &ending.statistics;
    return statistics != nullptr && !statistics->warnings.empty();
  });
}

Disk disk_with_first_generation() {
  static const DiskImage image = [] {
    const auto disk = std::make_shared<SimulatedDisk>();
    save(model(1).contents(), group_path, small_save(small_io(disk), false));
    return disk->image().settled();
  }();
  return std::make_shared<SimulatedDisk>(image);
}

void require_that(bool holds, const std::string& problem) {
  if (!holds) throw Wrong(problem);
}

// Throws Wrong unless the disk holds one whole generation: the new one, if any rank has said so.
unsigned check_promise(const Disk& disk, const Endings& endings, unsigned generation) {
  for (const Ending& ending : endings) require_that(ending.wrong.empty(), ending.wrong);
  const unsigned found = generation_at(group_path, small_io(disk));
  require_that(found != 0, "the earlier checkpoint is lost");
  require_that(found == generation || !any_succeeded(endings), "a false success");
  return found;
}

void check_no_litter(const Disk& disk) {
  Tree tree = read_tree(*disk, group_path);
  const Reader reader(group_path, small_io(disk));
  tree.erase("manifest.json");
  for (const ShardInfo& shard : reader.manifest().shards) tree.erase(shard.name);
  require_that(tree.empty(), "litter:" + listing(tree));
}

void check_next_job_recovers(const Disk& disk) {
  const Endings endings = launch_ranks(disk, {.generation = 3, .job = "the next job"});
  for (const Ending& ending : endings) require_that(ending.succeeded(), ending.describe());
  check_promise(disk, endings, 3);
  check_no_litter(disk);
}

struct Case {
  std::uint32_t victim;
  Point point;
};

// The calls of the committing rank and of another. Polls repeat, so only the first few count.
std::vector<Case> cases_of(const std::function<bool(Call)>& wanted) {
  std::array<Injector, rank_count> counters;
  launch_ranks(disk_with_first_generation(), {.hook = [&](std::uint32_t rank, const Event& event) {
                 return counters[rank].decide(event);
               }});
  std::vector<Case> cases;
  Stride stride;
  for (const std::uint32_t victim : {0U, 1U}) {
    for (const auto& [call, count] : counters[victim].counts) {
      for (unsigned index = 0; wanted(call) && index < std::min(count, 16U); ++index) {
        if (stride.take()) cases.push_back({victim, {call, index}});
      }
    }
  }
  return cases;
}

bool changes_disk(Call call) {
  using enum Call;
  return std::set{create,           write,  sync,          make_directory, rename,
                  rename_exclusive, remove, sync_directory}
      .contains(call);
}

// The runs mostly sleep, so several go at once. Returns what they found.
std::string sweep_ranks(const std::vector<Case>& cases,
                        const std::function<void(const Case&)>& run) {
  std::vector<std::string> problems(cases.size());
  std::atomic<std::size_t> next{0};
  std::array<std::thread, 12> threads;
  for (std::thread& thread : threads) {
    thread = std::thread([&] {
      for (std::size_t i = 0; (i = next++) < cases.size();) {
        const Ending ending = attempt([&] { return run(cases[i]), Statistics{}; });
        if (ending.succeeded()) continue;
        problems[i] = "rank " + std::to_string(cases[i].victim) + ", " +
                      name_of(cases[i].point.call) + " " + std::to_string(cases[i].point.index) +
                      ": " + ending.describe() + "\n";
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  std::string report = cases.empty() ? "there are no cases" : "";
  for (const std::string& problem : problems) report += problem;
  return report;
}

struct Harmed {
  Disk disk = disk_with_first_generation();
  Endings endings;
  unsigned generation = 0;
};

Harmed harm(const Case& at, const Injury& injury, Duration duration, milliseconds timeout) {
  Harmed run;
  Injector injector(injury, at.point, duration);
  // A single fault spares the victim's way in: a rank that cannot enter is left to the timeout.
  std::atomic<bool> armed{duration != Duration::once};
  const auto hook = [&](std::uint32_t rank, const Event& event) {
    if (rank != at.victim) return Fate{};
    if (event.call == Call::lock) armed = true;
    return armed ? injector.decide(event) : Fate{};
  };
  run.endings = launch_ranks(run.disk, {.timeout = timeout, .hook = hook});
  run.generation = check_promise(run.disk, run.endings, 2);
  return run;
}

const Injury& injury_called(std::string_view name) {
  return *std::ranges::find(injuries(), name, &Injury::name);
}

TEST_CASE("A fault of one rank fails all ranks at once, or none", "[ranks]") {
  for (const char* name : {"EIO", "ENOENT though it happened"}) {
    const Injury& injury = injury_called(name);
    const auto run_case = [&](const Case& at) {
      const Harmed run = harm(at, injury, Duration::once, milliseconds(5000));
      require_that(!any_says(run.endings, "timed out"), "the others were not told");
      // Only a rank that fails while it waits for the verdict can disagree with it.
      require_that(run.endings[0].succeeded() == run.endings[2].succeeded(), "the ranks disagree");
      // A commit that may not be durable keeps the generation before it.
      const bool keeps_both = run.generation == 2 && !run.endings[0].succeeded();
      if (keeps_both || any_warned(run.endings)) return check_next_job_recovers(run.disk);
      check_no_litter(run.disk);
    };
    INFO(name);
    CHECK(sweep_ranks(cases_of([&](Call call) { return injury.applies_to(call); }), run_case) ==
          "");
  }
}

TEST_CASE("A rank's disk that fills at any moment gives no false success and no hang", "[ranks]") {
  const Injury& full = injury_called("ENOSPC");
  const Injury no_room{
      "no room",
      full.fate,
      {Call::create, Call::write, Call::allocate, Call::sync, Call::make_directory}};
  const auto run_case = [&](const Case& at) {
    check_next_job_recovers(harm(at, no_room, Duration::all_calls, hasty).disk);
  };
  CHECK(sweep_ranks(cases_of([&](Call call) { return no_room.applies_to(call); }), run_case) == "");
}

TEST_CASE("What a rank leaves that dies at any moment never counts later", "[ranks]") {
  const auto run_case = [&](const Case& at) {
    const Harmed run = harm(at, injury_called("EIO"), Duration::all_calls, hasty);
    // Against the rules, with the same name for the job.
    check_promise(run.disk, launch_ranks(run.disk, {.generation = 1, .timeout = hasty}), 1);
    check_next_job_recovers(run.disk);
  };
  CHECK(sweep_ranks(cases_of(changes_disk), run_case) == "");
}

TEST_CASE("A save that takes a running group for dead can fail it, but breaks nothing", "[ranks]") {
  const auto run_case = [&](const Case& at) {
    const Disk disk = disk_with_first_generation();
    const auto liar = watch_os(disk, [](const Event& event) {
      return event.call == Call::lock ? Fate::pretend() : Fate{};
    });
    std::atomic<unsigned> count{0};
    const auto hook = [&](std::uint32_t rank, const Event& event) {
      if (rank == at.victim && event.call == at.point.call && count++ == at.point.index) {
        attempt([&] {
          return save(model(2).contents(), group_path, small_save(small_io(liar), true)).statistics;
        });
      }
      return Fate{};
    };
    check_promise(disk, launch_ranks(disk, {.timeout = hasty, .hook = hook}), 2);
  };
  CHECK(sweep_ranks(cases_of(changes_disk), run_case) == "");
}

TEST_CASE("There is one commit, after the files of a rank that appear late",
          "[ranks][concurrent]") {
  const Disk disk = disk_with_first_generation();
  std::map<Path, unsigned> looks; // only rank 0's own thread looks for these
  std::vector<unsigned> unseen_at_commit;
  const auto hook = [&](std::uint32_t rank, const Event& event) {
    if (rank != 0) return Fate{};
    const std::string name = event.path.filename().string();
    if (event.call == Call::rename && name == "manifest.json") {
      unseen_at_commit.push_back(static_cast<unsigned>(
          std::ranges::count_if(looks, [](const auto& file) { return file.second <= 10; })));
    }
    const bool is_late = (name == "2.part" || name.ends_with("-00002.shard")) &&
                         (event.call == Call::open || event.call == Call::path_status);
    return is_late && ++looks[event.path] <= 10 ? Fate::fail(aio::Cause::not_found, ENOENT)
                                                : Fate{};
  };
  for (const Ending& ending : launch_ranks(disk, {.hook = hook})) CHECK(ending.succeeded());
  CHECK(looks.size() == 2);
  CHECK(unseen_at_commit == std::vector<unsigned>{0});
  CHECK(generation_at(group_path, small_io(disk)) == 2);
  CHECK_NOTHROW(check_no_litter(disk));
}

TEST_CASE("A shard that rank 0 never finds is not committed", "[ranks][concurrent]") {
  const Disk disk = disk_with_first_generation();
  const auto hook = [](std::uint32_t rank, const Event& event) {
    const bool hidden = rank == 0 && event.call == Call::path_status &&
                        event.path.string().ends_with("-00002.shard");
    return hidden ? Fate::fail(aio::Cause::not_found, ENOENT) : Fate{};
  };
  const Endings endings = launch_ranks(disk, {.timeout = milliseconds(800), .hook = hook});
  CHECK(any_says(endings, "rank 2 has written this shard"));
  CHECK(!any_succeeded(endings));
  CHECK(generation_at(group_path, small_io(disk)) == 1);
}

// What decides which checkpoint an image holds: the files beside the manifest.
std::string checkpoint_key(const DiskImage& image) {
  std::string key;
  const std::size_t folder = image.nodes[0].durable.entries.at("ckpt");
  for (const auto& [name, node] : image.nodes[folder].durable.entries) {
    if (name != "manifest.json" && !name.ends_with(".shard")) continue;
    key += name + std::to_string(std::hash<std::string>()(*image.nodes[node].durable.bytes));
  }
  return key;
}

TEST_CASE("A power cut leaves a whole checkpoint, and the new one if any rank returned",
          "[ranks]") {
  const Disk disk = disk_with_first_generation();
  std::mutex mutex;
  std::vector<std::pair<DiskImage, bool>> moments; // and whether a rank had returned
  const auto record = [&](bool returned) {
    const std::lock_guard lock(mutex);
    moments.emplace_back(disk->image(), returned);
  };
  const auto hook = [&](std::uint32_t /*rank*/, const Event& event) {
    // Each sync and rename that counts has a moment before it. So has the one after it.
    const bool in_meeting = event.path.string().find(".meeting") != std::string::npos;
    if (changes_disk(event.call) && event.call != Call::write && !in_meeting) record(false);
    // Another rank may return as soon as it can read the verdict.
    if (event.call == Call::rename_exclusive && event.path.filename() == "verdict") record(true);
    return Fate{};
  };
  for (const Ending& ending :
       launch_ranks(disk, {.hook = hook, .on_success = [&] { record(true); }})) {
    REQUIRE(ending.succeeded());
  }
  std::map<std::string, unsigned> generations;
  std::set<unsigned> seen;
  Stride stride;
  for (const auto& [image, returned] : moments) {
    if (!stride.take() && !returned) continue;
    for (const DiskImage& outcome : image.after_power_cuts(4, generations.size())) {
      const auto [entry, is_new] = generations.try_emplace(checkpoint_key(outcome));
      if (is_new) {
        entry->second =
            generation_at(group_path, small_io(std::make_shared<SimulatedDisk>(outcome)));
      }
      if (entry->second == 0 || (returned && entry->second != 2)) FAIL("a checkpoint was lost");
      seen.insert(entry->second);
    }
  }
  CHECK(seen == std::set<unsigned>{1, 2});
}

} // namespace
} // namespace dscheckpoint::testing
