// What a run does to its process: forked children, descriptors and memory.
#include "faults/scenarios.hpp"
#include "support/catch.hpp"

#include <atomic>
#include <fstream>
#include <sys/wait.h>
#include <unistd.h>

namespace dscheckpoint::testing {

TEST_CASE("a child forked during a save neither hangs nor removes anything", "[run]") {
  const Workspace workspace;
  std::atomic<bool> parked = false;
  std::atomic<bool> released = false;
  const auto os = watch_real_os([&](const Event& event) {
    if (event.call == Call::sync && event.path.extension() == ".shard") parked = true;
    while (parked && !released) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return Fate{};
  });
  std::optional<Manager> manager(
      std::in_place, workspace.root(),
      ManagerOptions{.retention = {.keep_last = 1}, .save = small_save(small_io(os), false)});
  std::optional<PendingSave> pending = manager->save_async(1, model(1).contents());
  while (!parked) std::this_thread::yield();
  const pid_t child = fork();
  if (child == 0) {
    alarm(30);
    const Ending ending = attempt([&] { return pending->wait().statistics; });
    pending.reset();
    manager.reset();
    _exit(ending.error && ending.error->kind() == ErrorKind::usage ? 0 : 1);
  }
  int status = -1;
  CHECK(waitpid(child, &status, 0) == child);
  CHECK(status == 0);
  released = true;
  manager->wait();
  CHECK(generation_at(manager->path_of(1), small_io(watch_real_os())) == 1);
}

TEST_CASE("200 saves with rotation leave descriptors, memory and the folder flat", "[run]") {
  if (!std::filesystem::exists("/proc/self/statm")) {
    WARN("skipped: this system has no /proc");
    return;
  }
  const auto entry_count = [](const Path& folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  };
  const auto resident_bytes = [] {
    std::int64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages;
    return pages * sysconf(_SC_PAGESIZE);
  };
  const Workspace workspace;
  const std::string weight(std::size_t{256} << 10, 'w');
  Contents contents;
  contents.add("weight", DType::u8, {weight.size()}, weight);
  Manager manager(workspace.root(), {.retention = {.keep_last = 2},
                                     .save = {.io = {.os = watch_real_os()}},
                                     .background = {.staging_bytes = 1 << 20}});
  std::uint64_t step = 0;
  const auto cycle = [&](unsigned count) {
    while (count-- > 0) manager.save_async(++step, contents);
    manager.wait();
    return std::pair(entry_count("/proc/self/fd"), resident_bytes());
  };
  const auto early = cycle(20);
  const auto late = cycle(200);
  CHECK(late.first == early.first);
  CHECK(entry_count(workspace.root()) == 4); // with the marks of the run and its writer
  // A sanitizer holds freed memory back, and those builds thin the sweeps.
  if (Stride().is_full()) CHECK(late.second - early.second < 8 << 20); // of 50 MiB saved
}

} // namespace dscheckpoint::testing
