// What network mounts do that a local disk does not, and a manifest on a failing sector.
#include "aio/forwarding_os.hpp"
#include "faults/scenarios.hpp"
#include "support/catch.hpp"

#include <atomic>
#include <cerrno>
#include <future>

namespace dscheckpoint::testing {
namespace {

// As on SMB: a locked file can be read and written only through the descriptor with the lock.
class MandatoryLocks final : public aio::ForwardingOs {
public:
  MandatoryLocks() : ForwardingOs(aio::native_os()) {}

  aio::Status try_lock(aio::Handle handle) override {
    const std::lock_guard lock(mutex_);
    const aio::Status status = ForwardingOs::try_lock(handle);
    if (status.ok()) holders_[inode_of(handle)] = handle;
    return status;
  }

  aio::Status close(aio::Handle handle) override {
    const std::lock_guard lock(mutex_);
    std::erase_if(holders_, [&](const auto& held) { return held.second == handle; });
    return ForwardingOs::close(handle);
  }

  aio::Completion transfer(const aio::Operation& operation) override {
    const std::lock_guard lock(mutex_);
    const auto held = holders_.find(inode_of(operation.handle));
    if (held == holders_.end() || held->second == operation.handle)
      return ForwardingOs::transfer(operation);
    ++refusal_count;
    return {operation.tag, aio::status_of(EACCES, "transfer")};
  }

  std::atomic<unsigned> refusal_count = 0;

private:
  std::uint64_t inode_of(aio::Handle handle) {
    aio::FileStatus file;
    return status(handle, file).ok() ? file.inode : 0;
  }

  std::mutex mutex_;
  std::map<std::uint64_t, aio::Handle> holders_;
};

// Rank 1 takes three timeouts over its part, so the save lasts only if its heartbeats are seen.
std::vector<Ending> save_with_a_slow_rank(const Path& path, const std::shared_ptr<aio::Os>& os) {
  constexpr std::chrono::milliseconds timeout(800);
  const auto save_as = [&](std::uint32_t rank) {
    SaveOptions options = small_save(small_io(os), false);
    options.group = std::make_shared<Group>(rank, 2, "job", timeout);
    bool delayed = rank == 0;
    options.io.on_progress = [&](const Progress& progress) {
      if (progress.bytes_total > 0 && !std::exchange(delayed, true))
        std::this_thread::sleep_for(3 * timeout);
    };
    return attempt([&] {
      return save(rank == 0 ? Contents{} : model(1).contents(), path, options).statistics;
    });
  };
  auto other = std::async(std::launch::async, save_as, 1);
  return {save_as(0), other.get()};
}

TEST_CASE("saves and heartbeats work where locks are mandatory", "[mounts]") {
  const Workspace workspace;
  const auto os = std::make_shared<MandatoryLocks>();
  Manager manager(workspace.root(),
                  {.retention = {.keep_last = 1}, .save = {.io = small_io(os), .verify = true}});
  for (const unsigned step : {1U, 1U, 2U})
    CHECK(manager.save(step, model(step).contents()).statistics.warnings.empty());
  CHECK(generation_at(manager.path_of(2), small_io(os)) == 2);
  for (const Ending& ending : save_with_a_slow_rank(workspace.root() / "group", os)) {
    INFO(ending.describe());
    CHECK(ending.succeeded());
  }
  CHECK(os->refusal_count == 0);
}

TEST_CASE("a first save works where there is no exclusive rename, and a link gives EIO",
          "[mounts]") {
  const Workspace workspace;
  const IoOptions io = small_io(watch_real_os([](const Event& event) {
    if (event.call == Call::rename_exclusive) return Fate::fail(aio::Cause::invalid, EINVAL);
    return event.call == Call::link ? Fate::fail(aio::Cause::other, EIO) : Fate{};
  }));
  const SaveResult result = save(model(1).contents(), workspace.root(), small_save(io, false));
  CHECK(result.statistics.fallbacks.at(0).find("no exclusive rename") != std::string::npos);
  CHECK(generation_at(workspace.root(), io) == 1);
}

TEST_CASE("ESTALE means that a file was replaced, and is no news of a heartbeat", "[mounts]") {
  const Workspace workspace;
  std::atomic<unsigned> look_count = 0;
  const auto os = watch_real_os([&](const Event& event) {
    const bool on_heartbeat =
        event.path.extension() == ".alive" && event.call == Call::handle_status;
    const bool on_shard = event.path.extension() == ".shard" && event.call == Call::read;
    return on_shard || (on_heartbeat && ++look_count % 7 < 5)
               ? Fate{aio::status_of(ESTALE, ""), false}
               : Fate{};
  });
  for (const Ending& ending : save_with_a_slow_rank(workspace.root(), os)) {
    INFO(ending.describe());
    CHECK(ending.succeeded());
  }
  CHECK(look_count > 7);
  const VerifyReport report = verify(workspace.root(), small_io(os));
  CHECK(gravest_kind(report.faults) == ErrorKind::incomplete);
}

#ifdef DSCHECKPOINT_HAS_ISAL
TEST_CASE("the spare stands in for a manifest that cannot be read", "[mounts]") {
  const Workspace workspace;
  const Path checkpoint = workspace.root() / "checkpoint";
  save(model(1).contents(), checkpoint, {.parity = 0.02});
  const Tree original = read_tree(*aio::native_os(), checkpoint);
  const Call failing = GENERATE(Call::read, Call::open);
  std::atomic<bool> replaced = false;
  const IoOptions io = small_io(watch_real_os([&](const Event& event) {
    if (event.path != checkpoint / "manifest.json") return Fate{};
    if (event.call == Call::rename) replaced = true;
    return event.call == failing && !replaced ? Fate::fail(aio::Cause::other, EIO) : Fate{};
  }));
  verify_paths({checkpoint}, {.io = io}, [](const Verdict& verdict) {
    CHECK(verdict.report.faults.at(0).os_code == EIO);
    CHECK(verdict.report.blocks_checked > 0);
    CHECK(verdict.report.repairable);
  });
  CHECK(salvage(checkpoint, workspace.root() / "out.safetensors", {.io = io}).written.file_count ==
        1);
  CHECK(repair(checkpoint, {.io = io}).repaired == std::vector<std::string>{"manifest.json"});
  CHECK(read_tree(*aio::native_os(), checkpoint) == original);
}
#endif

} // namespace
} // namespace dscheckpoint::testing
