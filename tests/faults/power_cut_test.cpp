// Cuts the power before every call of every scenario that writes, on a simulated disk.
#include "faults/scenarios.hpp"
#include "faults/simulated_disk.hpp"
#include "support/catch.hpp"

#include <cerrno>
#include <iostream>

namespace dscheckpoint::testing {
namespace {

constexpr unsigned random_outcomes = 24; // per cut, besides the systematic ones

bool is_sync(const Event& event) {
  return event.call == Call::sync || event.call == Call::sync_directory;
}

Place place_on(std::shared_ptr<aio::Os> os) { return {"/", small_io(std::move(os))}; }

DiskImage image_of(const Tree& tree) {
  SimulatedDisk disk;
  write_tree(disk, "/", tree);
  return disk.image().settled();
}

// The disk as it was between the calls of one run. Calls that change nothing add no image.
struct Recording {
  std::vector<DiskImage> images; // the last one is from after the return
  unsigned call_count = 0;
  Ending ending;
};

using Tamper = std::function<Fate(const Event&, const SimulatedDisk&)>;

Recording record(const DiskImage& start, const std::function<void(const Place&)>& work,
                 const Tamper& tamper = {}) {
  Recording recording{.images = {start}};
  const auto disk = std::make_shared<SimulatedDisk>(start);
  std::mutex mutex;
  unsigned version = disk->version();
  const auto os = watch_os(disk, [&](const Event& event) {
    const std::lock_guard lock(mutex);
    ++recording.call_count;
    const unsigned now = disk->version();
    if (std::exchange(version, now) != now) recording.images.push_back(disk->image());
    return tamper ? tamper(event, *disk) : Fate{};
  });
  recording.ending = attempt([&] { return work(place_on(os)), Statistics{}; });
  recording.images.push_back(disk->image());
  return recording;
}

// Keeps the moments at which a directory changed, and takes the files' bytes as synced. That makes
// two runs in a row affordable, and what one run leaves to the next is its names.
Recording names_only(Recording recording) {
  std::vector<DiskImage> kept;
  std::vector<std::size_t> previous;
  for (DiskImage& image : recording.images) {
    std::vector<std::size_t> unsynced_counts;
    for (DiskImage::Node& node : image.nodes) {
      if (!node.directory) node = {false, node.cached, node.cached, {}};
      if (node.directory) unsynced_counts.push_back(node.unsynced.size());
    }
    if (std::exchange(previous, unsynced_counts) != unsynced_counts) kept.emplace_back();
    kept.back() = std::move(image);
  }
  recording.images = std::move(kept);
  return recording;
}

// A digest of what can be reached from the root, to spare examining the same outcome twice.
std::size_t digest(const DiskImage& image, std::size_t node = 0) {
  const std::hash<std::string> hash;
  std::string summary = std::to_string(hash(*image.nodes[node].durable.bytes));
  for (const auto& [name, child] : image.nodes[node].durable.entries) {
    summary += "/" + name + "=" + std::to_string(digest(image, child));
  }
  return hash(summary);
}

// Restarts from every outcome of cuts, and says which of them break the promise.
class Examiner {
public:
  Examiner(const Scenario& scenario, unsigned random_count)
      : scenario_(scenario), random_count_(random_count) {}

  // Returns the first broken promise, or an empty string.
  std::string cut_everywhere(const Recording& recording, Stride* stride = nullptr) {
    // Last first, as that is where most faults show.
    for (std::size_t moment = recording.images.size(); moment-- > 0;) {
      const bool returned = moment + 1 == recording.images.size();
      if (stride != nullptr && !stride->take() && !returned && moment > 0) continue;
      const bool promised = returned && recording.ending.succeeded();
      ++cut_count;
      const DiskImage& image = recording.images[moment];
      for (const DiskImage& outcome : image.after_power_cuts(random_count_, cut_count)) {
        const Verdict& verdict = examine(outcome);
        const std::string when = "cut " + std::to_string(moment) + ": ";
        if (!verdict.holds) return when + verdict.damage;
        if (promised && verdict.holds != Holds::after) return when + "a reported success was lost";
      }
    }
    return "";
  }

  [[nodiscard]] std::size_t outcome_count() const { return verdicts_.size(); }

  unsigned cut_count = 0;
  std::set<Holds> seen;
  bool run_again = false; // after each restart
  std::string litter;     // an example of what such a run left behind
  std::multiset<std::string> finished_names;

private:
  struct Verdict {
    std::optional<Holds> holds;
    std::string damage;
  };

  const Verdict& examine(const DiskImage& outcome) {
    const auto [entry, is_new] = verdicts_.try_emplace(digest(outcome));
    if (!is_new) return entry->second;
    const auto disk = std::make_shared<SimulatedDisk>(outcome);
    try {
      const Holds holds = scenario_.observe(place_on(disk));
      if (run_again) {
        scenario_.run_again(place_on(disk));
        const Tree tree = read_tree(*disk, "/");
        if (clearable_names_in(tree) != finished_names)
          litter = "left:" + listing(tree, finished_names);
      }
      seen.insert(holds);
      entry->second.holds = holds;
    } catch (const std::exception& error) {
      entry->second.damage = error.what();
    }
    return entry->second;
  }

  const Scenario& scenario_;
  unsigned random_count_;
  std::map<std::size_t, Verdict> verdicts_;
};

Recording record_success(const Scenario& scenario, const Tamper& tamper = {}) {
  Recording recording = record(image_of(scenario.start), scenario.run, tamper);
  INFO(recording.ending.describe());
  REQUIRE(recording.ending.succeeded());
  return recording;
}

TEST_CASE("a power cut leaves the old state or the new, and the new after a success", "[power]") {
  for (const Scenario& scenario : scenarios()) {
    if (!scenario.writes()) continue;
    INFO(scenario.name);
    const Recording recording = record_success(scenario);
    SimulatedDisk finished(recording.images.back());
    Examiner examiner(scenario, random_outcomes);
    examiner.run_again = static_cast<bool>(scenario.run_again);
    examiner.finished_names = names_in(read_tree(finished, "/"));
    Stride stride;
    CHECK(examiner.cut_everywhere(recording, &stride) == "");
    CHECK(examiner.litter == "");
    CHECK(examiner.seen.contains(Holds::before));
    CHECK(examiner.seen.contains(Holds::after));
    std::cout << "power, " << scenario.name << ": " << recording.call_count << " calls, "
              << examiner.cut_count << " cuts, " << examiner.outcome_count() << " outcomes\n";
  }
}

// A kill keeps the cache. The next run must not build on names that only the cache holds.
TEST_CASE("a power cut during the run that follows a killed one loses nothing", "[power]") {
  for (const Scenario& scenario : scenarios()) {
    if (!scenario.run_again) continue;
    Examiner examiner(scenario, 0);
    Stride stride;
    unsigned kill_count = 0;
    const Recording first = names_only(record_success(scenario));
    for (const DiskImage& killed : first.images) {
      if (!stride.take()) continue;
      INFO(scenario.name << ", kill " << kill_count++);
      const Recording next = names_only(record(killed, scenario.run_again));
      CHECK(next.ending.describe() == "success");
      CHECK(examiner.cut_everywhere(next) == "");
    }
    std::cout << "kill, then power, " << scenario.name << ": " << kill_count << " kills, "
              << examiner.cut_count << " cuts, " << examiner.outcome_count() << " outcomes\n";
  }
}

TEST_CASE("a power cut after a failed sync loses nothing", "[power]") {
  for (const Scenario& scenario : scenarios()) {
    if (!scenario.writes()) continue;
    Examiner examiner(scenario, 0);
    Stride stride;
    for (unsigned failed = 0;; ++failed) {
      INFO(scenario.name << ", sync " << failed);
      unsigned sync_count = 0;
      bool spared = false;
      const Recording recording =
          record(image_of(scenario.start), scenario.run, [&](const Event& event, const auto&) {
            const bool fails = is_sync(event) && sync_count++ == failed;
            if (fails) spared = scenario.can_spare(event);
            return fails ? Fate::fail(aio::Cause::other, EIO) : Fate{};
          });
      if (sync_count <= failed) break;
      CHECK(recording.ending.error.has_value() != spared);
      if (stride.take()) CHECK(examiner.cut_everywhere(names_only(recording)) == "");
    }
    CHECK(examiner.cut_count > 0);
    std::cout << "failed sync, then power, " << scenario.name << ": " << examiner.cut_count
              << " cuts, " << examiner.outcome_count() << " outcomes\n";
  }
}

// Whether a cut can leave something that the next run does not clear away, or fails on.
bool can_litter(const Scenario& scenario, const Recording& recording) {
  SimulatedDisk finished(recording.images.back());
  Examiner examiner(scenario, 0);
  examiner.run_again = static_cast<bool>(scenario.run_again);
  examiner.finished_names = names_in(read_tree(finished, "/"));
  return !examiner.cut_everywhere(recording).empty() || !examiner.litter.empty();
}

// Leaves out each sync in turn, and returns how many omissions the cuts exposed. One that has
// nothing to flush cannot matter here; every other one must be exposed.
unsigned leave_out_each_sync(const Scenario& scenario, const DiskImage& start) {
  unsigned exposed_count = 0;
  for (unsigned omitted = 0;; ++omitted) {
    unsigned sync_count = 0;
    bool idle = false;
    Path path;
    std::optional<Path> last_synced;
    const auto omit = [&](const Event& event, const SimulatedDisk& disk) {
      if (!is_sync(event)) return Fate{};
      // A file that is open twice is synced through both handles, and here either covers both.
      const bool repeat =
          std::exchange(last_synced, event.path) == event.path && event.call == Call::sync;
      if ((repeat ? sync_count - 1 : sync_count++) != omitted) return Fate{};
      idle = !disk.has_unsynced(event.path);
      path = event.path;
      return Fate::pretend();
    };
    const Recording recording = record(start, scenario.run, omit);
    if (sync_count <= omitted) return exposed_count;
    INFO(scenario.name << " without sync " << omitted << ", of " << path.string());
    REQUIRE(recording.ending.succeeded());
    const bool exposed = !Examiner(scenario, random_outcomes).cut_everywhere(recording).empty() ||
                         (!idle && can_litter(scenario, recording));
    if (idle || scenario.needs_every_sync) CHECK(exposed == !idle);
    exposed_count += exposed ? 1 : 0;
  }
}

TEST_CASE("the power cuts expose the omission of any one sync", "[power]") {
  for (const Scenario& scenario : scenarios()) {
    if (!scenario.writes()) continue;
    const unsigned exposed_count = leave_out_each_sync(scenario, image_of(scenario.start));
    CHECK(exposed_count >= (scenario.only_deletes ? 1U : 2U)); // a file and its name, at the least
    std::cout << "syncs left out and exposed, " << scenario.name << ": " << exposed_count << "\n";
  }
}

// The syncs of parents that were already there are idle above. This is what they are for.
TEST_CASE("a save makes durable the folders that somebody else created and never synced",
          "[power]") {
  const Scenario& scenario = scenario_named("first save");
  SimulatedDisk disk;
  write_tree(disk, "/", {{"runs/", ""}, {"runs/seven/", ""}, {"runs/seven/checkpoint/", ""}});
  const Recording recording = record(disk.image(), scenario.run);
  REQUIRE(recording.ending.succeeded());
  CHECK(Examiner(scenario, random_outcomes).cut_everywhere(recording) == "");
  CHECK(leave_out_each_sync(scenario, disk.image()) ==
        leave_out_each_sync(scenario, image_of(scenario.start)));
}

} // namespace
} // namespace dscheckpoint::testing
