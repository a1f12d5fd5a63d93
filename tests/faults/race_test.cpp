// Two operations on one path at once: interleaved call by call through the seam, and left to the
// scheduler.
#include "faults/scenarios.hpp"
#include "support/catch.hpp"
#include "support/scratch.hpp"

#include <array>
#include <atomic>
#include <cerrno>
#include <iostream>
#include <random>

namespace dscheckpoint::testing {
namespace {

// How many steps each party takes before the other goes on, the first party first. The party
// whose turn it is when the schedule ends runs to its end.
using Schedule = std::vector<unsigned>;

// A step is a call that reads or changes a name or a lock. The others cannot affect a rival.
bool is_step(const Event& event, const Path& root) {
  using enum Call;
  static const std::set steps{open,
                              create,
                              lock,
                              list,
                              link,
                              make_directory,
                              rename,
                              remove,
                              rename_exclusive,
                              remove_directory};
  // Closing a marker may release a lock, and the folders above the workspace never change.
  if (event.call == close)
    return event.path.extension() == ".tmp" || event.path.extension() == ".pending";
  if (event.call == path_status) return event.path.native().size() > root.native().size();
  return steps.contains(event.call);
}

class Turns {
public:
  explicit Turns(Schedule schedule) : schedule_(std::move(schedule)) {}

  void step(unsigned party) {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return turn_ % 2 == party || finished_; });
      if (finished_ || turn_ >= schedule_.size()) return;
      if (schedule_[turn_]-- > 0) return;
      ++turn_;
      changed_.notify_all();
    }
  }

  // For a party that waits for the other to close a file.
  void give_way() {
    const std::lock_guard lock(mutex_);
    ++turn_;
    changed_.notify_all();
  }

  void finish() {
    const std::lock_guard lock(mutex_);
    finished_ = true;
    changed_.notify_all();
  }

private:
  Schedule schedule_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t turn_ = 0;
  bool finished_ = false;
};

enum class Locks { honest, always_granted, missing };

const char* name_of(Locks locks) {
  if (locks == Locks::honest) return "honest locks";
  return locks == Locks::missing ? "no locks" : "locks that lie";
}

using Party = std::function<void(const Place&)>;

Party saver(unsigned generation, bool overwrite) {
  return [=](const Place& place) {
    save(model(generation).contents(), place.root / "checkpoint", small_save(place.io, overwrite));
  };
}

struct Race {
  std::string name;
  Tree start;
  std::array<Party, 2> parties;
  Locks locks = Locks::honest;
  std::function<void(const std::array<Ending, 2>&, const Workspace&, Findings&)> judge;
};

// Returns the steps that each party took. Without a schedule the parties run freely.
std::array<unsigned, 2> run_race(const Race& race, const std::optional<Schedule>& schedule,
                                 const Workspace& workspace, Findings& findings) {
  std::string name = race.name + (schedule ? ", turns of" : ", unscheduled");
  for (const unsigned steps : schedule.value_or(Schedule{})) name += " " + std::to_string(steps);
  findings.begin(name);
  workspace.reset(race.start);
  Turns turns(schedule.value_or(Schedule{}));
  std::array<std::atomic<unsigned>, 2> step_counts{};
  std::array<Ending, 2> endings;
  std::array<std::vector<std::string>, 2> misuses;
  const auto play = [&](unsigned party) {
    const auto os = watch_real_os([&](const Event& event) {
      if (!is_step(event, workspace.root())) return Fate{};
      ++step_counts.at(party);
      schedule ? turns.step(party) : std::this_thread::yield();
      if (event.call != Call::lock || race.locks == Locks::honest) return Fate{};
      return race.locks == Locks::missing ? Fate::fail(aio::Cause::unsupported, ENOLCK)
                                          : Fate::pretend();
    });
    os->on_pause = [&](std::chrono::milliseconds duration) {
      schedule ? turns.give_way() : std::this_thread::sleep_for(duration);
    };
    Place place{workspace.root(), small_io(os, schedule ? Backend::threads : Backend::automatic)};
    place.io.threads = schedule ? 1 : 2;
    endings.at(party) = attempt([&] { return race.parties.at(party)(place), Statistics{}; });
    misuses.at(party) = os->misuses();
    turns.finish();
  };
  std::thread second(play, 1);
  play(0);
  second.join();
  for (unsigned party = 0; party < 2; ++party) {
    for (const std::string& misuse : misuses.at(party)) findings.add(misuse);
    findings.expect(endings.at(party).wrong.empty(), endings.at(party).wrong);
  }
  try {
    race.judge(endings, workspace, findings);
  } catch (const std::exception& error) {
    findings.add(error.what());
  }
  return {step_counts[0], step_counts[1]};
}

struct Exploration {
  std::string name;
  unsigned run_count = 0;
  std::string report;

  void check() const {
    std::cout << "race, " << name << ": " << run_count << " interleavings\n";
    INFO(name);
    CHECK(report == "");
  }
};

// Every schedule in which each party is interrupted once at most, seeded ones with many short
// turns, and free runs.
Exploration explore(const Race& race) {
  constexpr unsigned seeded_count = 60;
  constexpr unsigned free_count = 20;
  const Workspace workspace;
  Findings findings;
  Stride stride;
  const unsigned first_steps = run_race(race, Schedule{}, workspace, findings)[0];
  for (unsigned first = 1; first < first_steps; ++first) {
    const unsigned second_steps = run_race(race, Schedule{first}, workspace, findings)[1];
    for (unsigned second = 1; second < second_steps; ++second) {
      if (stride.take()) run_race(race, Schedule{first, second}, workspace, findings);
    }
  }
  for (unsigned seed = 1; seed <= seeded_count; ++seed) {
    std::mt19937 generator(seed);
    Schedule schedule(24);
    for (unsigned& steps : schedule) steps = 1 + static_cast<unsigned>(generator() % 8);
    if (stride.take()) run_race(race, schedule, workspace, findings);
  }
  for (unsigned i = 0; i < free_count; ++i) run_race(race, std::nullopt, workspace, findings);
  return {race.name, findings.run_count(), findings.report()};
}

// The parties save generations 2 and 3, over generation 1 or where there is nothing.
Race two_saves(bool overwrite, Locks locks, unsigned& loss_count) {
  const auto judge = [=, &loss_count](const std::array<Ending, 2>& endings,
                                      const Workspace& workspace, Findings& findings) {
    const Place place{workspace.root(), small_io(watch_real_os())};
    const unsigned found = generation_at(place.root / "checkpoint", place.io);
    const std::string story = endings[0].describe() + " | " + endings[1].describe();
    std::set<unsigned> winners;
    for (unsigned party = 0; party < 2; ++party) {
      const Ending& ending = endings.at(party);
      if (ending.succeeded()) winners.insert(2 + party);
      if (!ending.error) continue;
      ++loss_count;
      findings.expect(!ending.error->fault().advice.empty(), "no advice: " + story);
      findings.expect(ending.error->kind() != ErrorKind::damaged, "called damage: " + story);
    }
    findings.expect(overwrite || winners.size() < 2, "both succeeded, without overwrite");
    // Saves that cannot see that the other is alive may each take the other for abandoned.
    findings.expect(locks != Locks::honest || !winners.empty(), "nobody won: " + story);
    if (winners.empty()) winners.insert(overwrite ? 1 : 0);
    findings.expect(winners.contains(found),
                    "generation " + std::to_string(found) + " is there after " + story);

    const std::multiset<std::string> usual = names_in(scenario_named("overwrite").start);
    if (names_in(workspace.tree()) == usual) return;
    saver(1, true)(place);
    findings.expect(locks == Locks::missing || names_in(workspace.tree()) == usual,
                    "litter after the next save:" + listing(workspace.tree()));
  };
  return {std::string(overwrite ? "two overwrites, " : "two first saves, ") + name_of(locks),
          overwrite ? scenario_named("overwrite").start : Tree{},
          {saver(2, overwrite), saver(3, overwrite)},
          locks,
          judge};
}

TEST_CASE("two saves to one path leave one whole winner and no false success", "[concurrent]") {
  const std::array locks{Locks::honest, Locks::always_granted, Locks::missing};
  std::array<Exploration, 2 * locks.size()> explorations;
  std::array<unsigned, explorations.size()> loss_counts{};
  in_parallel(explorations.size(), [&](std::size_t index) {
    const bool overwrite = index < locks.size();
    explorations.at(index) =
        explore(two_saves(overwrite, locks.at(index % locks.size()), loss_counts.at(index)));
  });
  for (const Exploration& exploration : explorations) exploration.check();
  CHECK(loss_counts.at(1) > 0); // with locks that lie, one overwrite did fence the other
}

// `reader` returns the generation that it saw.
void read_during_overwrite(const std::string& name,
                           const std::function<unsigned(const Place&)>& reader) {
  std::set<unsigned> seen;
  unsigned error_count = 0;
  const auto judge = [&](const std::array<Ending, 2>& endings, const Workspace& workspace,
                         Findings& findings) {
    findings.expect(endings[1].succeeded(), "the save failed: " + endings[1].describe());
    findings.expect(generation_at(workspace.root() / "checkpoint", small_io(watch_real_os())) == 2,
                    "the save was lost");
    if (!endings[0].error) return;
    ++error_count;
    for (const Fault& fault : endings[0].error->faults()) {
      findings.expect(fault.kind == ErrorKind::incomplete && !fault.advice.empty(),
                      "unclear: " + fault.describe());
    }
    findings.expect(!std::filesystem::exists(workspace.root() / "out.safetensors"),
                    "a failed export left its output");
  };
  explore({name + " during an overwrite",
           scenario_named("overwrite").start,
           {[&](const Place& place) { seen.insert(reader(place)); }, saver(2, true)},
           Locks::honest,
           judge})
      .check();
  CHECK(seen.contains(1));
  CHECK(*seen.rbegin() <= 2);
  CHECK(error_count + seen.count(2) > 0); // the overwrite did get in the reader's way
}

TEST_CASE("a reader during an overwrite gets the old state, the new one or a clear error",
          "[concurrent]") {
  read_during_overwrite("read", [](const Place& place) {
    return read_generation(Reader(place.root / "checkpoint", place.io));
  });
  read_during_overwrite("export", [](const Place& place) {
    export_files(place.root / "checkpoint", place.root / "out.safetensors", {.io = place.io});
    return generation_of_file(read_file(place.root / "out.safetensors"));
  });
  read_during_overwrite("verify", [](const Place& place) {
    const VerifyReport report = verify(place.root / "checkpoint", place.io);
    if (!report.ok()) throw Error(report.faults);
    return 1U; // a report does not say which generation it found whole
  });
}

} // namespace
} // namespace dscheckpoint::testing
