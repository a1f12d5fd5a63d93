// Background saves: what is captured and when, the memory cap, and failures that must be seen.
#include "unit/common.hpp"

#include <algorithm>
#include <atomic>
#include <thread>

namespace dscheckpoint::testing {
namespace {

// Holds a save's thread where the test wants it. No test here depends on how long anything takes.
class Gate {
public:
  void open() { open_ = true; }
  void pass() const {
    while (!open_) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  [[nodiscard]] SaveOptions holding_the_writer() const {
    SaveOptions options = small_blocks();
    options.io.on_progress = [this](const Progress&) { pass(); };
    return options;
  }

private:
  std::atomic<bool> open_{false};
};

struct ScriptedSource final : Source {
  void read(std::uint64_t /*offset*/, std::span<std::byte> out) const override {
    if (gate != nullptr) gate->pass();
    if (broken) throw std::runtime_error("the device is lost");
    std::ranges::fill(out, std::byte{'s'});
  }
  void check_unchanged() const override {
    if (changed) throw Error(ErrorKind::usage, "the source has changed");
  }

  const Gate* gate = nullptr;
  std::atomic<bool> broken{false};
  std::atomic<bool> changed{false};
};

std::shared_ptr<ScriptedSource> add_scripted(Model& model, const std::string& name) {
  const auto source = std::make_shared<ScriptedSource>();
  model.contents.tensors.push_back({name, DType::u8, {5000}, {source, 0, 5000}});
  model.expected[name] = std::string(5000, 's');
  return source;
}

Model ragged_model(std::uint64_t seed = 1) {
  Model model;
  model.add_bytes("first", 30'001, seed);
  model.add_bytes("empty", 0, seed);
  model.add_bytes("tiny", 3, seed + 1);
  model.add_bytes("last", 20'002, seed + 2);
  return model;
}

void scribble_on(Model& model) {
  for (std::string& bytes : model.storage) std::ranges::fill(bytes, '!');
}

void finish_unseen(const PendingSave& pending) {
  while (!pending.done()) std::this_thread::yield();
}

} // namespace

TEST_CASE("a background save stores the values that the tensors had when it returned",
          "[background][concurrent]") {
  const std::uint64_t cap = GENERATE(4096U, 5 * 4096U, 12 * 4096U, 1U << 20); // the state is 12.2
  const bool incremental = GENERATE(false, true);
  const Deferred deferred = GENERATE(Deferred{}, Deferred{"last"}, Deferred{"tiny", "empty"});
  const Scratch scratch;
  SaveOptions options = small_blocks(4 * page);
  if (incremental) save(ragged_model(7).contents, options.base = scratch / "base", small_blocks());
  BackgroundSaver saver({.staging_bytes = cap});
  Model model = ragged_model();
  model.contents.files.push_back({"notes", model.keep("attached")});

  const PendingSave pending = saver.save(model.contents, scratch / "new", options, deferred);
  std::ranges::fill(model.storage.front(), '!');
  if (!deferred.empty()) pending.fence();
  CHECK(pending.captured());
  scribble_on(model);
  CHECK(pending.wait().content_bytes == 50'014);
  check_holds(scratch / "new", model);
  CHECK(load_file(Reader(scratch / "new"), "notes", 8) == "attached");
}

TEST_CASE("a large state is captured by several threads", "[background][concurrent]") {
  const Scratch scratch;
  Model model = ragged_model();
  model.add_bytes("large", (std::size_t{9} << 20) + 1, 5);
  BackgroundSaver saver({.staging_bytes = 16 << 20});
  const PendingSave pending = saver.save(model.contents, scratch / "c", {.io = {.threads = 2}});
  scribble_on(model);
  pending.wait();
  check_holds(scratch / "c", model);
}

TEST_CASE("a save waits while two are unfinished or the staging memory is in use",
          "[background][concurrent]") {
  // Each save takes 13 pages.
  const auto [cap, fitting] =
      GENERATE(std::pair{25 * page, 1U}, std::pair{26 * page, 2U}, std::pair{1000 * page, 2U});
  const Scratch scratch;
  Gate gate;
  bool releasing = false;
  BackgroundSaver saver({cap, [&] {
                           if (releasing) gate.open();
                         }});
  std::vector<PendingSave> saves;
  for (unsigned i = 0; i <= fitting; ++i) {
    for (const PendingSave& earlier : saves) CHECK_FALSE(earlier.done());
    releasing = i == fitting;
    saves.push_back(saver.save(ragged_model(i).contents, scratch / std::to_string(i),
                               gate.holding_the_writer()));
  }
  CHECK(saves.front().done());
  saver.wait();
  for (unsigned i = 0; i <= fitting; ++i) check_holds(scratch / std::to_string(i), ragged_model(i));
}

TEST_CASE("saves to one path commit in the order of the calls", "[background][concurrent]") {
  const Scratch scratch;
  SaveOptions options = small_blocks();
  options.overwrite = true;
  {
    BackgroundSaver saver;
    for (unsigned i = 0; i < 10; ++i) saver.save(ragged_model(i).contents, scratch / "c", options);
  } // the destructor waits
  check_holds(scratch / "c", ragged_model(9));
  CHECK(names_in(scratch / "c") == committed_names(scratch / "c"));
}

TEST_CASE("a deferred tensor is read after the call returns, and commits only after the fence",
          "[background][concurrent]") {
  const Scratch scratch;
  Gate gate;
  Model model = ragged_model();
  add_scripted(model, "late")->gate = &gate;
  const auto early = add_scripted(model, "early");
  BackgroundSaver saver;
  const PendingSave pending = saver.save(model.contents, scratch / "c", small_blocks(), {"late"});
  CHECK_FALSE(pending.captured());
  scribble_on(model);
  early->changed = true; // which the caller is free to do
  gate.open();
  while (!pending.captured()) std::this_thread::yield();
  std::this_thread::sleep_for(std::chrono::milliseconds(100)); // a chance to commit too soon
  CHECK_FALSE(fs::exists(scratch / "c" / "manifest.json"));
  pending.wait();
  check_holds(scratch / "c", model);
}

TEST_CASE("a save that is cancelled, or whose source changes or fails, commits nothing",
          "[background][concurrent]") {
  const std::uint64_t cap = GENERATE(13 * page, 100 * page); // "late" in place, and staged
  const Scratch scratch;
  Gate gate;
  Model model = ragged_model();
  const auto late = add_scripted(model, "late");
  late->gate = &gate;
  BackgroundSaver saver({.staging_bytes = cap});
  const PendingSave pending = saver.save(model.contents, scratch / "c", small_blocks(), {"late"});
  SECTION("cancelled") {
    gate.open();
    pending.cancel("the step was skipped");
    CHECK(pending.captured());
    CHECK(mentions(error_of([&] { pending.wait(); }), "the step was skipped"));
  }
  SECTION("changed") {
    late->changed = true;
    gate.open();
    CHECK(mentions(error_of([&] { pending.wait(); }), "the source has changed"));
  }
  SECTION("failed with an exception of its own") {
    late->broken = true;
    gate.open();
    CHECK(mentions(error_of([&] { saver.wait(); }), "the device is lost"));
  }
  CHECK_FALSE(fs::exists(scratch / "c"));
  saver.save(ragged_model().contents, scratch / "c", small_blocks()).wait();
  check_holds(scratch / "c", ragged_model());
}

TEST_CASE("an exception from on_wait cancels a save that is not yet captured",
          "[background][concurrent]") {
  struct Interrupt {};
  const Scratch scratch;
  Gate gate;
  bool interrupting = true;
  BackgroundSaver saver({page, [&] {
                           gate.open();
                           if (std::exchange(interrupting, false)) throw Interrupt{};
                         }});
  CHECK_THROWS_AS(saver.save(ragged_model().contents, scratch / "c", gate.holding_the_writer()),
                  Interrupt);
  saver.wait(); // the caller has been told already
  CHECK_FALSE(fs::exists(scratch / "c"));
}

TEST_CASE("a failure whose handle is dropped is thrown by the next call, once",
          "[background][concurrent]") {
  const Scratch scratch;
  const Model model = ragged_model();
  save(model.contents, scratch / "taken");
  BackgroundSaver saver;
  finish_unseen(saver.save(model.contents, scratch / "taken"));
  std::function<void()> next_call;
  SECTION("check") {
    next_call = [&] { saver.check(); };
  }
  SECTION("wait") {
    next_call = [&] { saver.wait(); };
  }
  SECTION("save") {
    next_call = [&] { saver.save(model.contents, scratch / "next"); };
  }
  const Error error = error_of(next_call);
  CHECK(error.kind() == ErrorKind::exists);
  CHECK(mentions(error, "an earlier background save failed"));
  saver.wait();
  CHECK_FALSE(fs::exists(scratch / "next"));
}

TEST_CASE("two saves that fail are both reported", "[background][concurrent]") {
  const Scratch scratch;
  Gate gate;
  SaveOptions failing = small_blocks();
  failing.io.on_progress = [&](const Progress&) {
    gate.pass();
    throw Error(ErrorKind::io, "out of luck");
  };
  BackgroundSaver saver;
  for (const char* name : {"a", "b"}) saver.save(ragged_model().contents, scratch / name, failing);
  gate.open();
  CHECK(error_of([&] { saver.wait(); }).faults().size() == 2);
}

TEST_CASE("a handle still gives its failure after the saver is gone", "[background][concurrent]") {
  const Scratch scratch;
  write_file(scratch / "file", "in the way");
  const PendingSave pending = BackgroundSaver().save(ragged_model().contents, scratch / "file/c");
  CHECK(pending.done());
  CHECK_THROWS_AS(pending.wait(), Error);
}

TEST_CASE("bad contents and bad settings are refused by the call itself", "[background]") {
  const Scratch scratch;
  Model twice = ragged_model();
  twice.add_bytes("tiny", 3, 1);
  BackgroundSaver saver;
  CHECK(error_of([&] { saver.save(twice.contents, scratch / "c"); }).kind() == ErrorKind::usage);
  const SaveOptions odd{.io = {.block_size_bytes = 5}};
  CHECK(error_of([&] { saver.save({}, scratch / "c", odd); }).kind() == ErrorKind::usage);
  CHECK(error_of([] { const BackgroundSaver none({.staging_bytes = 4095}); }).kind() ==
        ErrorKind::usage);
  CHECK(saver.save({}, scratch / "c").wait().tensor_count == 0);
}

} // namespace dscheckpoint::testing
