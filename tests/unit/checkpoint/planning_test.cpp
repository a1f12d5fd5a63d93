// What a group settles before it writes, and groups whose tree has several levels.
#include "support/simulated_ranks.hpp"
#include "support/watched_os.hpp"
#include "unit/ranks.hpp"

#include <dscheckpoint/copy.hpp>

namespace dscheckpoint::testing {
namespace {

// Each rank has one row of `count` tensors, whose bytes come from a table that never changes.
Contents rows_of(std::uint32_t rank, std::uint32_t size, const std::string& prefix,
                 std::uint32_t count = 3) {
  static const std::string table = random_bytes(4096, 1);
  Contents contents;
  for (std::uint32_t index = 0; index < count; ++index) {
    contents.tensors.push_back({prefix + std::to_string(index),
                                DType::u8,
                                {size, 1},
                                {&table[rank], 1},
                                Box{{rank, 0}, {1, 1}}});
  }
  contents.tensors.push_back(
      {"shared", DType::u8, {8}, {table.data(), 8}, std::nullopt, Replica{rank, size}});
  contents.state = R"({"step":1,"own":{"union":{")" + std::to_string(rank) + R"(":0}}})";
  return contents;
}

std::shared_ptr<WatchedOs> counting_shards(std::atomic<int>& count) {
  const auto os = std::make_shared<WatchedOs>();
  os->hook = [&count](const Event& event) {
    if (event.call == Call::create && event.path.extension() == ".shard") ++count;
    return Fate{};
  };
  return os;
}

TEST_CASE("A group's mistake is refused before any rank writes", "[group][concurrent]") {
  const Scratch scratch;
  const auto keys = std::make_shared<MemoryKeys>();
  std::atomic<int> shard_count = 0;
  const std::uint32_t size = GENERATE(3U, 40U);
  const std::uint32_t odd = size - 2;
  const auto save_with = [&](const std::string& job, const std::function<void(Contents&)>& spoil) {
    return on_ranks(size, [&](std::uint32_t rank) {
      SaveOptions options = as_rank(rank, size, job);
      options.group->set_store(keys);
      options.io.os = counting_shards(shard_count);
      Contents contents = rows_of(rank, size, "refused");
      if (rank == odd && spoil) spoil(contents);
      save(contents, scratch / job, options);
    });
  };
  check_all_say(save_with("sound", {}), "success"); // so rank 0 knows the sound layout
  shard_count = 0;
  const std::string named = "rank " + std::to_string(odd);
  check_all_say(save_with("gap", [](Contents& own) { own.tensors.erase(own.tensors.begin()); }),
                "none has the one at [" + std::to_string(odd) + ", 0]");
  check_all_say(save_with("overlap", [](Contents& own) { own.tensors[0].box->start[0] = 0; }),
                "[1, 1] at [0, 0] of " + named);
  check_all_say(save_with("dtype", [](Contents& own) { own.tensors[1].dtype = DType::i8; }), named);
  check_all_say(save_with("bytes",
                          [](Contents& own) {
                            own.tensors[3].data = {"12345678", 8};
                          }),
                "and " + named);
  check_all_say(save_with("holder", [](Contents& own) { own.tensors.pop_back(); }),
                "ranks hold it");
  check_all_say(save_with("state", [](Contents& own) { own.state[8] = '2'; }), named + " has");
  CHECK(shard_count == 0);
  CHECK(names_in(scratch.path()) == Names{"sound"});
}

TEST_CASE("A save that cannot fit a limit writes nothing", "[group]") {
  const Scratch scratch;
  std::atomic<int> shard_count = 0;
  const auto failures = on_ranks(2, [&](std::uint32_t rank) {
    SaveOptions options = as_rank(rank, 2);
    options.io.os = counting_shards(shard_count);
    options.shard_size_bytes = page;
    const std::uint64_t size_bytes = 600'000 * page; // each rank's shards alone would fit
    const Data zeros = Data::strided("", 1, {size_bytes}, {0});
    save({.tensors = {{std::to_string(rank), DType::u8, {size_bytes}, zeros}}}, scratch / "c",
         options);
  });
  check_all_say(failures, "the shard count");

  SaveOptions alone = small_blocks(page);
  alone.io.os = counting_shards(shard_count);
  const std::uint64_t size_bytes = 1'000'001 * std::uint64_t{page};
  const Contents huge{
      .tensors = {{"w", DType::u8, {size_bytes}, Data::strided("", 1, {size_bytes}, {0})}}};
  CHECK(mentions(error_of([&] { save(huge, scratch / "c", alone); }), "the shard count"));
  CHECK(shard_count == 0);
  CHECK(names_in(scratch.path()).empty());
}

TEST_CASE("A layout is exchanged again only when it has changed", "[group]") {
  const Scratch scratch;
  const auto save_rows = [&](const std::string& name, bool has_extra) {
    const auto contents_of = [&](std::uint32_t rank) {
      Contents contents = rows_of(rank, 4, scratch.path().string(), 500);
      if (has_extra && rank == 3) contents.tensors.push_back({"extra", DType::u8, {1}, {"x", 1}});
      return contents;
    };
    return simulate_save(4, contents_of, scratch / name, {.most_listed_pieces = 0});
  };
  const SimulatedSave first = save_rows("first", false);
  const SimulatedSave second = save_rows("second", false);
  CHECK((first.rounds == 2 && second.rounds == 2));
  CHECK(second.note_bytes < first.note_bytes - 3 * 500);
  CHECK(save_rows("third", true).rounds == 3);
  CHECK(load_tensor(Reader(scratch / "third"), "extra", 1) == "x");
  CHECK(diff(scratch / "first", scratch / "second").identical());
}

TEST_CASE("The root of an index grows with the tensors plus the ranks", "[index]") {
  const Scratch scratch;
  const std::uint32_t size = sweep_stride() == 1 ? 1100 : 70; // three levels, or two
  const SimulatedSave saved =
      simulate_save(size, [&](std::uint32_t rank) { return rows_of(rank, size, "w", 100); },
                    scratch / "c", {.most_listed_pieces = 0});
  CHECK(saved.result.shard_count == size);
  CHECK(fs::file_size(scratch / "c" / "manifest.json") < 200 * (size + 100));
  CHECK(
      same(load_tensor(Reader(scratch / "c"), "w99", size), random_bytes(4096, 1).substr(0, size)));
  CHECK(verify(scratch / "c").ok());
}

TEST_CASE("Ranks below another rank save, gather and resume", "[group][concurrent]") {
  const Scratch scratch;
  constexpr std::uint32_t size = 36;
  const auto keys = GENERATE(true, false) ? std::make_shared<MemoryKeys>() : nullptr;
  std::atomic<bool> is_wrong = false;
  std::string warnings;
  const auto failures = on_ranks(size, [&](std::uint32_t rank) {
    ManagerOptions options{.save = as_rank(rank, size)};
    options.save.group->set_store(keys);
    options.save.most_listed_pieces = 0;
    options.on_warning = [&](const std::string& message) { warnings += message; };
    Manager run(scratch.path(), options);
    run.save(1, rows_of(rank, size, "w"));
    run.save(2, rows_of(rank, size, "w"));
    const auto all =
        options.save.group->gather(scratch.path(), [&] { return std::to_string(rank); });
    const auto step = run.restore_latest([&](std::uint64_t number, const Reader& reader) {
      if (number == 2 && rank == 34) throw Error(ErrorKind::damaged, "a flipped bit");
      is_wrong =
          is_wrong || load_tensor(reader, "w0", size) != random_bytes(4096, 1).substr(0, size);
    });
    if (step != 1 || all.size() != size || all[34] != "34") is_wrong = true;
  });
  check_all_say(failures, "success");
  CHECK(!is_wrong);
  CHECK(warnings.find("on rank 34: a flipped bit") != std::string::npos);
  if (keys) CHECK(keys->size() == 0);
}

TEST_CASE("A step that one rank does not find stops a resume, and is not passed over",
          "[group][concurrent]") {
  const Scratch scratch;
  for (const char* root : {"mirror", "another"}) {
    Manager run(scratch / root);
    run.save(1, {});
    run.save(2, {});
  }
  copy_checkpoints(scratch / "mirror", scratch / "run");
  fs::remove_all(scratch / "run" / "step-00000002");
  const char* mistaken = GENERATE("typo", "another");
  const auto failures = on_ranks(2, [&](std::uint32_t rank) {
    Manager run(scratch / "run",
                {.save = as_rank(rank, 2), .mirror = scratch / (rank == 0 ? "mirror" : mistaken)});
    run.restore_latest([](std::uint64_t /*step*/, const Reader& /*reader*/) {});
  });
  check_all_say(failures, "the same mirror");
}

TEST_CASE("A parent names its child that does not come", "[group][concurrent]") {
  const Scratch scratch;
  const auto keys = std::make_shared<MemoryKeys>();
  Failures failures = on_ranks(35, [&](std::uint32_t rank) {
    SaveOptions options;
    options.group = std::make_shared<Group>(rank, 36, "job", std::chrono::seconds(2));
    options.group->set_store(keys);
    save({}, scratch / "c", options);
  });
  check_all_say(failures, "rank 35 did not come");
}

} // namespace
} // namespace dscheckpoint::testing
