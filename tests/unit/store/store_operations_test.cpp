// The public operations on every store. On the memory store they may not touch a file.
#include "aio/forwarding_os.hpp"
#include "format/galois.hpp"
#include "unit/store_fixture.hpp"

#include <future>

namespace dscheckpoint::testing {
namespace {

class PathCountingOs final : public aio::ForwardingOs {
public:
  PathCountingOs() : ForwardingOs(aio::native_os()) {}
  mutable std::atomic<unsigned> count{0};

private:
  [[nodiscard]] aio::Path forwarded(const aio::Path& path) const override {
    ++count;
    return path;
  }
};

struct Operations : StoreFixture {
  explicit Operations(const std::string& kind) : StoreFixture(kind), on_files(kind == "files") {
    options.io.os = os;
    model.add_bytes("large", 20 * page + 7, 1);
    model.add("text", DType::u8, {6 * page}, compressible_bytes(6 * page, 2));
  }

  void check_file_calls() const { CHECK((os->count > 0) == on_files); }

  bool on_files;
  std::shared_ptr<PathCountingOs> os = std::make_shared<PathCountingOs>();
  SaveOptions options = small_blocks(8 * page, Compression::zstd);
  Model model;
};

TEST_CASE("Any store saves, overwrites, reuses a base and loads", "[store][concurrent]") {
  Operations at(EACH_STORE());
  at.options.verify = true;
  save(at.model.contents, at.path, at.options);
  CHECK(error_of([&] { Reader(at.root, at.options.io); }).kind() == ErrorKind::incomplete);
  CHECK(error_of([&] { save({}, at.path, at.options); }).kind() == ErrorKind::exists);
  at.options.overwrite = true;
  const SaveResult second = save(at.model.contents, at.path, at.options);
  CHECK(at.names().size() == second.shard_count + 1);
  check_holds(at.path, at.model, at.options.io);

  at.options.base = at.path;
  BackgroundSaver saver;
  const SaveResult next = saver.save(at.model.contents, at.root / "next", at.options).wait();
  CHECK(next.reused_bytes > 0);
  check_holds(at.root / "next", at.model, at.options.io);
  CHECK(inspect(at.path, {.io = at.options.io}).manifest.tensors.size() == 2);
  at.check_file_calls();
}

TEST_CASE("Any store takes files in, and gives them back", "[store]") {
  const Operations at(EACH_STORE());
  const std::string content = random_bytes(5 * page + 1, 3);
  write_file(at.scratch / "config.bin", content);
  save_files({at.scratch / "config.bin"}, at.path);
  export_files(at.path, at.scratch / "out");
  CHECK(same(read_file(at.scratch / "out" / "config.bin"), content));
}

TEST_CASE("Any store finds damage, and repairs it", "[store]") {
  Operations at(EACH_STORE());
  const bool with_parity = format::galois::available();
  at.options.parity = with_parity ? 0.2 : 0;
  save(at.model.contents, at.path, at.options);
  RepairOptions how{at.options.io};
  const std::string shard = Reader(at.path).manifest().shards.at(0).name;
  const std::string original = at.get(shard);
  if (!with_parity) {
    how.copies = {at.root / "copy"};
    const auto copy = store::open(at.context, store::Place(how.copies[0]));
    copy->with_place([&] {
      const auto out = copy->create(shard, {});
      out->append(bytes_of(original));
      out->finish();
    });
  }
  std::string damaged = original;
  damaged[page + 5] ^= 1;
  at.put(shard, damaged);
  if (with_parity) at.put("manifest.json", "{");
  const VerifyReport report = verify(at.path, at.options.io);
  CHECK(report.faults.size() == (with_parity ? 2 : 1));
  CHECK(report.repairable == with_parity);

  CHECK(repair(at.path, how).ok());
  CHECK(same(at.get(shard), original));
  check_holds(at.path, at.model, at.options.io);
  at.check_file_calls();
}

TEST_CASE("Any store serves a run, for one rank and for three", "[store][concurrent]") {
  Operations at(EACH_STORE());
  const std::uint32_t size = GENERATE(1U, 3U);
  for (TensorData& tensor : at.model.contents.tensors) tensor.replica = {0, size};
  const auto train = [&](std::uint32_t rank) {
    ManagerOptions options{.retention = {.keep_last = 2}, .save = at.options, .incremental = true};
    options.save.group = std::make_shared<Group>(rank, size, "job");
    Contents own = at.model.contents;
    for (TensorData& tensor : own.tensors) tensor.replica = {rank, size};
    Manager run(at.path, options);
    const bool fresh = !run.restore_latest([](std::uint64_t, const Reader&) {});
    for (std::uint64_t step = 1; step <= 3; ++step) run.save(step, own);
    run.save_async(4, own);
    return fresh ? run.restore_latest([](std::uint64_t, const Reader&) {}) : std::nullopt;
  };
  std::vector<std::future<std::optional<std::uint64_t>>> ranks;
  ranks.reserve(size);
  for (std::uint32_t rank = 0; rank < size; ++rank) {
    ranks.push_back(std::async(std::launch::async, train, rank));
  }
  for (auto& rank : ranks) CHECK(rank.get() == 4U);

  const std::vector<StepInfo> steps = list_run(at.path, at.options.io);
  REQUIRE(steps.size() == 2);
  CHECK(steps[0].step == 3);
  check_holds(steps[1].path, at.model, at.options.io);
  CHECK(collect_garbage(at.path, false, at.options.io).files.empty());
  at.check_file_calls();
}

TEST_CASE("Any store takes a copy and gives one, and a cancelled copy resumes",
          "[store][concurrent]") {
  Operations at(EACH_STORE());
  at.options.parity = format::galois::available() ? 0.1 : 0;
  const std::string config = random_bytes(9 * page + 1, 3);
  at.model.contents.files.push_back(
      {.path = "a/config", .data = at.model.keep(config), .sealed = true});
  save(at.model.contents, at.scratch / "original", at.options);

  CopyOptions stopping;
  stopping.io.on_progress = [](const Progress& progress) {
    if (progress.bytes_done > progress.bytes_total / 2) throw std::domain_error("stop");
  };
  CHECK_THROWS_AS(copy_checkpoints(at.scratch / "original", at.path, stopping), std::domain_error);
  CHECK(!at.place->status("manifest.json"));
  const CopyResult resumed = copy_checkpoints(at.scratch / "original", at.path, {.verify = true});
  CHECK(resumed.reused_bytes > 0);
  CHECK(resumed.reused_bytes < resumed.stored_bytes);
  CHECK(at.commits->saves().size() == 1);
  CHECK(error_of([&] { copy_checkpoints(at.scratch / "original", at.path); }).kind() ==
        ErrorKind::exists);

  CHECK(copy_checkpoints(at.path, at.scratch / "back").stored_bytes == resumed.stored_bytes);
  check_holds(at.scratch / "back", at.model);
  CHECK(same(read_file(at.scratch / "back" / "a" / "config"), config));
}

TEST_CASE("A cancelled operation stops, and commits nothing", "[store][concurrent]") {
  Operations at(EACH_STORE());
  const auto token = std::make_shared<CancellationToken>();
  at.options.io.cancellation = token;
  at.options.overwrite = true;
  save(at.model.contents, at.path, at.options);
  const Names before = at.names();

  at.options.io.on_progress = [&](const Progress& progress) {
    if (progress.bytes_done == progress.bytes_total) token->cancel();
  };
  CHECK(error_of([&] { save(at.model.contents, at.path, at.options); }).kind() ==
        ErrorKind::interrupted);
  CHECK(at.names() == before);
  at.options.io.on_progress = {};
  CHECK(error_of([&] { static_cast<void>(verify(at.path, at.options.io)); }).kind() ==
        ErrorKind::interrupted);

  at.options.io.cancellation =
      std::make_shared<CancellationToken>([] { throw std::domain_error("own reason"); });
  CHECK_THROWS_AS(save(at.model.contents, at.path, at.options), std::domain_error);
  CHECK(at.names() == before);
  check_holds(at.path, at.model);
}

} // namespace
} // namespace dscheckpoint::testing
