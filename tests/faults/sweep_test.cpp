// Fails every call of every scenario, in every way, on the real OS.
#include "faults/injector.hpp"
#include "faults/scenarios.hpp"
#include "support/catch.hpp"

#include <algorithm>
#include <iostream>

namespace dscheckpoint::testing {
namespace {

bool is_transfer(Call call) { return call == Call::read || call == Call::write; }

bool is_queue_call(Call call) {
  return call == Call::make_queue || call == Call::submit || call == Call::reap;
}

// These calls take a path and no open file, so every backend makes them alike.
bool is_about_names(Call call) {
  using enum Call;
  return std::set{path_status,      volume_status, list,     make_directory, rename,
                  rename_exclusive, exchange,      link,     remove,         remove_directory,
                  sync_directory,   real_path,     read_link}
      .contains(call);
}

// Calls that may have dropped data when they fail, and so must be neither repeated nor ignored.
bool is_final(const Event& event) {
  return event.call == Call::sync || event.call == Call::sync_directory ||
         (event.call == Call::close && event.written);
}

bool is_transient(const Fate& fate) {
  return fate.report && fate.report->cause == aio::Cause::transient;
}

bool makes_progress(const Fate& fate) { return fate.shorten != nullptr && fate.shorten(2) > 0; }

// One run with one fault, and all that it must live up to.
struct Trial {
  const Scenario& scenario;
  const Injury& injury;
  Duration duration;
  const Injector& injector;
  const Ending& ending;

  template <class Test> [[nodiscard]] bool hit(Test test) const {
    return std::ranges::any_of(injector.hits, test);
  }

  [[nodiscard]] bool must_fail() const {
    if (hit([&](const Event& event) { return is_final(event) && !scenario.can_spare(event); })) {
      return true;
    }
    const bool passing = is_transient(injury.fate) && duration == Duration::once;
    if (passing || makes_progress(injury.fate)) return false;
    // What is read after the commit only serves to clear old files away.
    const bool reads_matter = injector.hit_before_publishing && !scenario.survives_reads &&
                              is_transfer(injector.hits[0].call) &&
                              !scenario.can_spare(injector.hits[0]);
    return reads_matter || hit([](const Event& event) { return event.call == Call::write; });
  }

  [[nodiscard]] bool must_succeed() const {
    if (must_fail() || hit(is_final)) return false;
    // A direct transfer that never gets past its first page is an error; a buffered one creeps on.
    if (makes_progress(injury.fate)) {
      return duration == Duration::once || !hit([](const Event& event) { return event.direct; });
    }
    return is_transient(injury.fate) && duration == Duration::once &&
           injector.hits.front().call != Call::close;
  }

  // The calls that clean up were failing, or the commit was in doubt and both states had to stay.
  [[nodiscard]] bool may_litter() const {
    if (injector.hit_after_publishing || scenario.only_deletes) return true;
    if (scenario.moves_old_files && duration != Duration::once) return true;
    return hit([&](const Event& event) {
      const bool looks = event.call == Call::path_status || event.call == Call::list;
      const std::string name = event.path.filename().string();
      if (looks) return duration != Duration::once && without_ids(name) != name;
      return event.call == Call::remove || event.call == Call::remove_directory;
    });
  }

  // A fault that was passed over can come back after the commit, and only then be an error.
  [[nodiscard]] bool failed_early() const {
    if (scenario.only_deletes && duration != Duration::once) return false; // it cannot rename back
    return injector.hit_before_publishing &&
           !(scenario.can_spare(injector.hits[0]) && injector.hit_after_publishing);
  }

  [[nodiscard]] bool is_precise(const Fault& fault) const {
    const int code = injury.fate.report ? injury.fate.report->code : 0;
    if (fault.kind != ErrorKind::io || fault.os_code != code) return false;
    if (fault.cause.empty() || fault.advice.empty()) return false;
    return hit([&](const Event& event) {
      if (code != 0 && fault.operation != name_of(event.call)) return false;
      if (is_queue_call(event.call)) return true;
      if (!is_transfer(event.call)) return !fault.path.empty();
      return !fault.path.empty() && !fault.operation.empty() && fault.offset && fault.bytes_done &&
             fault.bytes_done < fault.bytes_expected;
    });
  }

  void check_ending(Findings& findings) const {
    if (!ending.wrong.empty()) return findings.add(ending.wrong);
    if (ending.error) {
      findings.expect(!must_succeed(), "it gave up: " + ending.describe());
      findings.expect(is_precise(ending.error->fault()), "imprecise: " + ending.describe());
      return;
    }
    findings.expect(!must_fail(), "false success");
    findings.expect(!makes_progress(injury.fate) || ending.statistics.short_transfers > 0 ||
                        !scenario.counts_all_transfers,
                    "a short transfer was not counted");
  }
};

class Sweep {
public:
  Sweep(const Scenario& scenario, Backend backend, Findings& findings)
      : scenario_(scenario), backend_(backend), findings_(findings) {}

  // Returns the number of points. Buffered files differ only in transfers and cache advice.
  unsigned run(bool direct_io) {
    direct_io_ = direct_io;
    unsigned point_count = 0;
    for (const auto& [call, count] : run_unharmed()) {
      if (!direct_io && !is_transfer(call) && call != Call::advise) continue;
      if (backend_ == Backend::uring && is_about_names(call)) continue; // Wine sweeps only IOCP
      for (unsigned index = 0; index < count; ++index) {
        if (!stride_.take()) continue;
        ++point_count;
        try_point({call, index});
      }
    }
    return point_count;
  }

  unsigned fault_count = 0; // runs in which the fault struck
  unsigned overtakings = 0;
  bool touched_shards = false;
  bool named_tensors = false;

private:
  Ending run_under(Injector& injector) {
    if (!fresh_) workspace_.reset(scenario_.start);
    // The runs take turns at shuffled completions, and at one worker or two.
    const unsigned turn = findings_.run_count();
    const auto os = watch_real_os([&](const Event& event) { return injector.decide(event); },
                                  turn % 2 == 0 ? turn : 0);
    IoOptions io = small_io(os, backend_);
    io.direct_io = direct_io_;
    io.threads = turn % 5 == 4 ? 2 : 1;
    Ending ending = attempt([&] { return scenario_.run({workspace_.root(), io}); });
    for (const std::string& misuse : os->misuses()) findings_.add(misuse);
    overtakings += os->seen().overtakings;
    tree_ = workspace_.tree();
    fresh_ = tree_ == scenario_.start;
    return ending;
  }

  std::map<Call, unsigned> run_unharmed() {
    std::map<Call, unsigned> counts;
    // Ten runs have every mix of shuffling and workers, and five have each of them.
    for (int repeat = 0; repeat < (stride_.is_full() ? 10 : 5); ++repeat) {
      findings_.begin(scenario_.name + ", unharmed");
      Injector counter;
      const Ending ending = run_under(counter);
      findings_.expect(ending.succeeded(), ending.describe());
      findings_.expect(!scenario_.uses_queue || ending.statistics.backend == backend_,
                       "another backend ran");
      findings_.expect(!scenario_.writes() ||
                           observe(scenario_, healthy(), findings_) == Holds::after,
                       "success, without the new state");
      for (const auto& [call, count] : counter.counts) counts[call] = std::max(counts[call], count);
    }
    finished_names_ = names_in(tree_);
    return counts;
  }

  void try_point(Point point) {
    for (const Injury& injury : injuries()) {
      if (!injury.applies_to(point.call)) continue;
      // The twins take turns from point to point, and the other way round on the other backend.
      const unsigned turn = (point.index + (backend_ == Backend::threads ? 0 : 1)) % 2;
      if (injury.twin != turn) try_fault(injury, point, Duration::once, "once");
      if (injury.twin != 1 - turn) try_fault(injury, point, Duration::same_call, "from then on");
      if (injury.name == "EIO")
        try_fault(injury, point, Duration::all_calls, "and all later calls");
    }
  }

  void try_fault(const Injury& injury, Point point, Duration duration, const std::string& how) {
    findings_.begin(scenario_.name + (direct_io_ ? "" : ", buffered") + ", " + injury.name +
                    " at " + name_of(point.call) + " " + std::to_string(point.index) + " " + how);
    Injector injector(injury, point, duration);
    const Ending ending = run_under(injector);
    if (injector.hits.empty()) { // this run needed fewer calls
      return findings_.expect(ending.succeeded(), ending.describe());
    }
    ++fault_count;
    const Trial trial{scenario_, injury, duration, injector, ending};
    trial.check_ending(findings_);
    touched_shards = touched_shards || injector.hits.front().path.extension() == ".shard";
    named_tensors = named_tensors || (ending.error && !ending.error->fault().tensors.empty());
    if (!scenario_.writes()) return findings_.expect(fresh_, "reading changed the files");
    if (without_writer_marks(tree_) == without_writer_marks(scenario_.start)) {
      return findings_.expect(!ending.succeeded(), "success, with nothing written");
    }
    check_destination(trial);
  }

  void check_destination(const Trial& trial) {
    const std::optional<Holds> holds = observe(scenario_, healthy(), findings_);
    if (!holds) return;
    const bool succeeded = trial.ending.succeeded();
    findings_.expect(!succeeded || holds == Holds::after, "success, without the new state");
    if (!scenario_.atomic) return;
    findings_.expect(succeeded || holds == Holds::before || !trial.failed_early(),
                     "it failed early and still replaced the old state");
    findings_.expect(holds != Holds::part_way || trial.duration != Duration::once,
                     "one passing fault left the work part way");
    if (holds != Holds::before && names_in(tree_) == finished_names_) return;

    findings_.expect(trial.may_litter(), "litter:" + listing(tree_, finished_names_));
    findings_.expect(!succeeded || !trial.ending.statistics.warnings.empty(),
                     "litter without a warning:" + listing(tree_, finished_names_));
    remove_kept_backups(trial);
    const Ending again = attempt([&] { return scenario_.run_again(healthy()), Statistics{}; });
    findings_.expect(again.succeeded(), "the next run failed: " + again.describe());
    tree_ = workspace_.tree();
    findings_.expect(names_in(tree_) == finished_names_,
                     "litter after the next run:" + listing(tree_, finished_names_));
  }

  // Replaced files that could not be put back are kept for good, in a folder that a warning names.
  static void remove_kept_backups(const Trial& trial) {
    constexpr std::string_view opening = "the files that were replaced are in ";
    const auto& error = trial.ending.error;
    if (!error || error->statistics() == nullptr) return;
    for (const std::string& warning : error->statistics()->warnings) {
      if (warning.starts_with(opening)) std::filesystem::remove_all(warning.substr(opening.size()));
    }
  }

  [[nodiscard]] Place healthy() const { return {workspace_.root(), small_io(watch_real_os())}; }

  const Scenario& scenario_;
  Backend backend_;
  Findings& findings_;
  Workspace workspace_;
  Stride stride_;
  bool direct_io_ = true;
  Tree tree_;          // as the last run left it
  bool fresh_ = false; // the workspace holds exactly the scenario's start
  std::multiset<std::string> finished_names_;
};

struct Result {
  unsigned point_count = 0;
  unsigned fault_count = 0;
  unsigned overtakings = 0;
  std::string report;
};

void sweep_all(Backend backend) {
  std::vector<Result> results(scenarios().size());
  in_parallel(results.size(), [&](std::size_t index) {
    Findings findings;
    Sweep sweep(scenarios()[index], backend, findings);
    const unsigned point_count = sweep.run(true) + sweep.run(false);
    findings.begin("all runs");
    findings.expect(sweep.named_tensors || !sweep.touched_shards ||
                        !scenarios()[index].has_tensors || !Stride().is_full(),
                    "no error named the tensors that it affects");
    results[index] = {point_count, sweep.fault_count, sweep.overtakings, findings.report()};
  });
  for (std::size_t index = 0; index < results.size(); ++index) {
    const Result& result = results[index];
    const std::string& name = scenarios()[index].name;
    std::cout << to_string(backend) << ", " << name << ": " << result.point_count
              << " fault points, " << result.fault_count << " faulted runs\n";
    INFO(name);
    CHECK(result.report == "");
    CHECK(result.fault_count > result.point_count);
    // A sample of a short read may have no run in which one transfer overtakes another.
    if (!Stride().is_full() && !scenarios()[index].writes()) continue;
    CHECK((result.overtakings > 0) == scenarios()[index].uses_queue);
  }
}

TEST_CASE("any fault on the thread pool ends in a true success or a precise error", "[sweep]") {
  sweep_all(Backend::threads);
}

TEST_CASE("any fault on the native queue ends in a true success or a precise error", "[sweep]") {
  const Backend backend = aio::native_os()->preferred_backend();
  std::unique_ptr<aio::Queue> queue;
  if (!aio::native_os()->make_queue(backend, 1, queue).ok()) {
    WARN("skipped: this system refuses the " << to_string(backend) << " backend");
    return;
  }
  sweep_all(backend);
}

} // namespace
} // namespace dscheckpoint::testing
