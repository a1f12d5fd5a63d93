// A group's mirror, to which each rank sends its own shards.
#include "support/watched_os.hpp"
#include "unit/ranks.hpp"

#include <cerrno>

namespace dscheckpoint::testing {
namespace {

constexpr std::uint32_t team_size = 3;

// One step of three ranks, each with a tensor of its own.
struct TeamRun {
  using Hook = std::function<Fate(std::uint32_t rank, const Event&)>;

  // `hook` sees the calls in the mirror. `absent` is a rank that leaves once the step is saved.
  explicit TeamRun(const Hook& hook = {}, std::optional<std::uint32_t> absent = {}) {
    for (std::uint32_t rank = 0; rank < team_size; ++rank) {
      whole.add_bytes(std::to_string(rank), 12 * page, rank);
    }
    const auto keys = std::make_shared<MemoryKeys>();
    const std::chrono::seconds timeout(absent ? 2 : 60);
    failures = on_ranks(team_size, [&](std::uint32_t rank) {
      const auto os = std::make_shared<WatchedOs>();
      os->hook = [&, rank](const Event& event) {
        if (event.path.string().find(mirror.string()) != 0) return Fate{};
        const std::lock_guard lock(mutex);
        if (event.call == Call::create && event.path.extension() == ".shard") {
          senders[event.path.stem().string().back()] = rank;
        }
        return hook ? hook(rank, event) : Fate{};
      };
      ManagerOptions options{.save = small_blocks(),
                             .mirror = rank == absent ? fs::path() : mirror};
      options.save.io.os = os;
      options.save.group = std::make_shared<Group>(rank, team_size, "job", timeout);
      options.save.group->set_store(keys);
      options.on_warning = [&](const std::string& message) { warnings += message; };
      Manager manager(scratch / "run", options);
      manager.save(1, {.tensors = {whole.contents.tensors[rank]}});
      manager.wait_for_mirror(!absent);
    });
  }

  void check_mirror() const {
    check_all_say(failures, "success");
    const fs::path step = mirror / "step-00000001";
    check_holds(step, whole);
    CHECK(names_in(step) == committed_names(step));
  }

  Scratch scratch;
  fs::path mirror = fs::canonical(scratch.path()) / "mirror";
  Model whole;
  std::mutex mutex;
  std::map<char, std::uint32_t> senders; // by the last digit of the shard's number
  std::string warnings;
  Failures failures;
};

TEST_CASE("Each rank sends its own shards to the mirror", "[mirror][concurrent]") {
  const TeamRun run;
  run.check_mirror();
  CHECK(run.senders == std::map<char, std::uint32_t>{{'0', 0}, {'1', 1}, {'2', 2}});
  CHECK(run.warnings == "");
}

TEST_CASE("Rank 0 sends what another rank fails to, at any of its calls", "[mirror][concurrent]") {
  unsigned taken_over = 0;
  for (std::size_t number = 1;; number += sweep_stride()) {
    CAPTURE(number);
    std::size_t count = 0;
    const TeamRun run([&](std::uint32_t rank, const Event& /*event*/) {
      return rank == 1 && ++count == number ? Fate::fail(EIO) : Fate{};
    });
    run.check_mirror();
    CHECK(run.senders.at('2') == 2);
    CHECK((run.senders.at('1') == 0) == (run.warnings.find("of rank 1") != std::string::npos));
    taken_over += run.senders.at('1') == 0 ? 1 : 0;
    if (count < number) break;
  }
  CHECK(taken_over > 0);
}

TEST_CASE("Rank 0 sends a step alone if a rank does not come", "[mirror][concurrent]") {
  const TeamRun run({}, 2);
  run.check_mirror();
  CHECK(run.warnings.find("rank 2 did not come") != std::string::npos);
}

} // namespace
} // namespace dscheckpoint::testing
