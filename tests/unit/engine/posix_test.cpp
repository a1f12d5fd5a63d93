// Limits and permissions that the kernel itself enforces.
#include "unit/common.hpp"

#include <csignal>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

namespace dscheckpoint::testing {
namespace {

class LoweredLimit {
public:
  using Resource = decltype(RLIMIT_FSIZE);

  LoweredLimit(Resource resource, rlim_t value) : resource_(resource) {
    REQUIRE(getrlimit(resource, &before_) == 0);
    const rlimit lowered{std::min(value, before_.rlim_max), before_.rlim_max};
    REQUIRE(setrlimit(resource, &lowered) == 0);
  }
  ~LoweredLimit() {
    if (setrlimit(resource_, &before_) != 0) std::abort();
    std::signal(SIGXFSZ, handler_);
  }

private:
  Resource resource_;
  rlimit before_{};
  void (*handler_)(int) = std::signal(SIGXFSZ, SIG_IGN);
};

// Root is exempt from permissions and from the limit on locked memory.
class OrdinaryUser {
public:
  OrdinaryUser() : was_root_(geteuid() == 0 && seteuid(65534) == 0) {}
  ~OrdinaryUser() {
    if (was_root_ && seteuid(0) != 0) std::abort();
  }

private:
  bool was_root_;
};

} // namespace

TEST_CASE("a write that runs out of room reports its file, offset, count and code", "[engine]") {
  const Backend backend = GENERATE(Backend::automatic, Backend::threads);
  const bool direct = GENERATE(true, false);
  const Scratch scratch;
  std::string bytes = random_bytes(8 * page, 1);
  aio::Engine engine({.backend = backend, .direct_io = direct});
  aio::Stream stream = engine.open(scratch / "file", aio::Mode::create);
  const aio::Outcome outcome = [&] {
    const LoweredLimit limit(RLIMIT_FSIZE, 4 * page);
    return stream.write(page, span_of(bytes)).outcome();
  }();

  CHECK(outcome.bytes_done == 3 * page);
  CHECK(outcome.short_transfers == 1);
  REQUIRE(outcome.faults.size() == 1);
  const Fault& fault = outcome.faults[0];
  CHECK(fault.kind == ErrorKind::io);
  CHECK(fault.path == scratch / "file");
  CHECK(fault.offset == page);
  CHECK(fault.bytes_expected == 8 * page);
  CHECK(fault.bytes_done == 3 * page);
  CHECK(fault.os_code == EFBIG);
  CHECK_FALSE(fault.advice.empty());

  // There is room again, and a later write works, but the file still has a hole.
  stream.write(0, span_of(bytes).first(page)).wait();
  CHECK(error_of([&] { stream.sync(); }).fault().os_code == EFBIG);
  CHECK(error_of([&] { stream.close(); }).fault().os_code == EFBIG);
}

TEST_CASE("a 64 KiB limit on locked memory is worked around and named", "[engine]") {
  const Scratch scratch;
  Model model;
  model.add_bytes("weight", 3 << 20, 2);
  save(model.contents, scratch / "checkpoint");
  fs::permissions(scratch.path(), fs::perms::all);
  const LoweredLimit limit(RLIMIT_MEMLOCK, 64 << 10);
  const OrdinaryUser user;
  const aio::Buffer probe(1 << 20);
  if (mlock(probe.data(), probe.size()) == 0 || access(scratch.path().c_str(), W_OK) != 0) {
    WARN("skipped: the limit on locked memory does not bind here, as under a sanitizer");
    return;
  }
  const SaveResult result = save(model.contents, scratch / "locked", {.io = {.lock_memory = true}});
  CHECK_FALSE(result.statistics.memory_locked);
  std::string fallbacks;
  for (const std::string& fallback : result.statistics.fallbacks) fallbacks += fallback;
  CHECK(fallbacks.find("memory locking") != std::string::npos);
  check_holds(scratch / "locked", model);

  const aio::Engine small(
      {.block_size_bytes = page, .queue_depth = 2, .threads = 1, .lock_memory = true});
  CHECK(small.statistics().memory_locked);
}

TEST_CASE("an unwritable destination is an error", "[commit]") {
  const Scratch scratch;
  Model model;
  model.add_bytes("weight", 100, 3);
  fs::permissions(scratch.path(), fs::perms(0555));
  const OrdinaryUser user;
  if (geteuid() == 0) {
    WARN("skipped: root cannot be given up here, and it may write anywhere");
    return;
  }
  for (const fs::path& path : {scratch / "new", scratch.path()}) {
    const Error error = error_of([&] { save(model.contents, path); });
    CHECK(error.kind() == ErrorKind::io);
    CHECK(error.fault().os_code == EACCES);
    CHECK(mentions(error, scratch.path().string()));
  }
}

TEST_CASE("the umask decides who may read a checkpoint", "[commit]") {
  const Scratch scratch;
  Model model;
  model.add_bytes("weight", 3 * page, 4);
  const auto mask = static_cast<mode_t>(GENERATE(022, 002, 077));
  const mode_t before = umask(mask);
  CHECK_NOTHROW(save(model.contents, scratch / "checkpoint", small_blocks(page)));
  umask(before);
  CHECK(fs::status(scratch / "checkpoint").permissions() == fs::perms(0777 & ~mask));
  REQUIRE(names_in(scratch / "checkpoint").size() == 4);
  for (const auto& entry : fs::directory_iterator(scratch / "checkpoint")) {
    CHECK(entry.status().permissions() == fs::perms(0666 & ~mask));
  }
}

} // namespace dscheckpoint::testing
