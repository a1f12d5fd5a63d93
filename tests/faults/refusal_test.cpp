// File systems that lack a call: the result is the same and says so, or is an early refusal.
#include "faults/scenarios.hpp"
#include "support/catch.hpp"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <mutex>
#include <thread>

namespace dscheckpoint::testing {
namespace {

using aio::Cause;

struct FileSystem {
  std::string name;
  WatchedOs::Hook hook;
  std::string fallback; // what the statistics must mention once it has refused; may be empty
};

WatchedOs::Hook without(const std::set<Call>& calls, Cause cause = Cause::unsupported,
                        int code = ENOTSUP) {
  return [=](const Event& event) {
    return calls.contains(event.call) ? Fate::fail(cause, code) : Fate{};
  };
}

Fate refuse_direct_open(const Event& event) {
  return {.refuse_direct =
              event.direct && (event.call == Call::open || event.call == Call::create)};
}

Fate refuse_direct_transfer(const Event& event) {
  const bool refused = event.direct && (event.call == Call::read || event.call == Call::write);
  return refused ? Fate::fail(Cause::invalid, EINVAL) : Fate{};
}

std::vector<FileSystem> file_systems() {
  using enum Call;
  return {
      {"no fallocate", without({allocate}), "preallocation"},
      {"no ftruncate", without({resize}), "preallocation"},
      {"ftruncate forbidden", without({resize}, Cause::permission, EPERM), "preallocation"},
      {"no exclusive rename", without({rename_exclusive}, Cause::invalid, EINVAL), ""},
      {"no exclusive rename or link", without({rename_exclusive, link}), "exclusive rename"},
      {"no link", without({link}, Cause::permission, EPERM), ""},
      {"no locks", without({lock}, Cause::unsupported, ENOLCK), ""},
      {"no directory sync", without({sync_directory}, Cause::invalid, EINVAL), "directories"},
      {"no statfs", without({volume_status}, Cause::unsupported, ENOSYS), ""},
      {"direct I/O refused at open", refuse_direct_open, "direct I/O"},
      {"direct I/O refused at the first transfer", refuse_direct_transfer, "direct I/O"},
      {"nothing but plain renames",
       [plain = without({allocate, resize, advise, lock, rename_exclusive, link, sync_directory,
                         volume_status})](const Event& event) {
         const Fate fate = plain(event);
         return fate.report ? fate : refuse_direct_open(event);
       },
       "direct I/O"},
  };
}

bool mentions(const std::vector<std::string>& messages, const std::string& words) {
  return std::ranges::any_of(messages, [&](const std::string& message) {
    return message.find(words) != std::string::npos;
  });
}

struct Run {
  Ending ending;
  bool refused = false;
  unsigned write_count = 0;
};

Run run_on(const WatchedOs::Hook& hook, const Scenario& scenario, const Workspace& workspace) {
  workspace.reset(scenario.start);
  std::atomic<bool> refused = false;
  std::atomic<unsigned> write_count = 0;
  const auto os = watch_real_os([&](const Event& event) {
    const Fate fate = hook(event);
    // A link only stands in for other calls, so its refusal alone needs no mention.
    if ((fate.report && event.call != Call::link) || fate.refuse_direct) refused = true;
    if (event.call == Call::write) ++write_count;
    return fate;
  });
  const Place place{workspace.root(), small_io(os, Backend::automatic)};
  Ending ending = attempt([&] { return scenario.run(place); });
  CHECK(os->misuses() == std::vector<std::string>{});
  return {std::move(ending), refused, write_count};
}

Holds holds(const Scenario& scenario, const Workspace& workspace) {
  return scenario.observe({workspace.root(), small_io(watch_real_os())});
}

// Where there are no hard links, a repair keeps the file that it replaces in that file's folder.
std::multiset<std::string> result_names(const Workspace& workspace) {
  std::multiset<std::string> names;
  for (const std::string& name : names_in(workspace.tree())) {
    names.insert(name.ends_with(".kept") ? name.substr(name.rfind('/')) : name);
  }
  return names;
}

TEST_CASE("a file system that lacks an optional call gives the same result and says so",
          "[refusal]") {
  const Workspace workspace;
  for (const Scenario& scenario : scenarios()) {
    REQUIRE(run_on(without({}), scenario, workspace).ending.succeeded());
    const std::multiset<std::string> usual_names = result_names(workspace);
    for (const FileSystem& file_system : file_systems()) {
      // On Windows a file keeps a removed name while it is open, as the edited file is. Only the
      // fallback for an exclusive rename removes that name, and Windows never needs the fallback.
      if (scenario.name == "acceptance of an edit" && file_system.name == "no exclusive rename" &&
          !replaces_open_files()) {
        continue;
      }
      INFO(scenario.name << ", " << file_system.name);
      const Run run = run_on(file_system.hook, scenario, workspace);
      CHECK(run.ending.describe() == "success");
      if (!run.ending.succeeded()) continue;
      if (scenario.writes()) CHECK(holds(scenario, workspace) == Holds::after);
      CHECK(result_names(workspace) == usual_names);
      if (!run.refused || file_system.fallback.empty()) continue;
      if (file_system.fallback == "direct I/O" && !scenario.uses_queue) continue;
      if (file_system.fallback == "direct I/O") CHECK_FALSE(run.ending.statistics.direct_io);
      CHECK(mentions(run.ending.statistics.fallbacks, file_system.fallback));
    }
  }
}

TEST_CASE("a file system without rename is refused before any data is written", "[refusal]") {
  const Workspace workspace;
  const std::set renames{Call::rename, Call::rename_exclusive, Call::link};
  for (const Scenario& scenario : scenarios()) {
    if (!scenario.writes() || !scenario.atomic) continue;
    for (const auto& hook : {without(renames), without(renames, Cause::permission, EPERM)}) {
      INFO(scenario.name);
      const Run run = run_on(hook, scenario, workspace);
      REQUIRE(run.ending.error);
      CHECK(run.ending.error->kind() == ErrorKind::io);
      CHECK(run.ending.error->fault().operation.starts_with("rename"));
      CHECK(run.write_count == 0);
      CHECK(listing(workspace.tree()) == listing(scenario.start));
      CHECK(holds(scenario, workspace) == Holds::before);
    }
  }
}

TEST_CASE("a link that happens but reports a taken name does not lose the output", "[refusal]") {
  const Workspace workspace;
  const auto lossy_nfs = [](const Event& event) {
    if (event.call == Call::rename_exclusive) return Fate::fail(Cause::invalid, EINVAL);
    return event.call == Call::link ? Fate{aio::Status{Cause::exists, EEXIST}, true} : Fate{};
  };
  for (const char* name : {"first save", "export to a new file"}) {
    INFO(name);
    const Scenario& scenario = scenario_named(name);
    CHECK(run_on(lossy_nfs, scenario, workspace).refused);
    CHECK(holds(scenario, workspace) == Holds::after);
  }
}

TEST_CASE("a refused native queue gives way to the thread pool, and says so", "[refusal]") {
  const Workspace workspace;
  for (const Scenario& scenario : scenarios()) {
    if (!scenario.uses_queue) continue;
    INFO(scenario.name);
    // On each thread, a request for the native queue is followed by one for the pool.
    std::mutex mutex;
    std::map<std::thread::id, unsigned> request_counts;
    const auto refuse_native = [&](const Event& event) {
      const std::lock_guard lock(mutex);
      const bool native =
          event.call == Call::make_queue && request_counts[std::this_thread::get_id()]++ % 2 == 0;
      return native ? Fate::fail(Cause::permission, EPERM) : Fate{};
    };
    const Run run = run_on(refuse_native, scenario, workspace);
    REQUIRE(run.ending.describe() == "success");
    CHECK(run.ending.statistics.backend == Backend::threads);
    CHECK(mentions(run.ending.statistics.fallbacks, "using the thread pool"));
    if (scenario.writes()) CHECK(holds(scenario, workspace) == Holds::after);
  }
}

} // namespace
} // namespace dscheckpoint::testing
