// Shards as streams: whole blocks in order and one sync, and loads that use the page cache.
#include "aio/forwarding_os.hpp"
#include "support/watched_os.hpp"
#include "unit/common.hpp"

#include <algorithm>
#include <atomic>
#include <thread>

namespace dscheckpoint::testing {
namespace {

constexpr std::size_t wide_block = 4 * page;

// Whole blocks with short ones between them.
Model many_blocks() {
  Model model;
  for (std::size_t i = 0; i < 5; ++i) {
    const std::size_t size = 40 * wide_block + 1000 * (i + 1);
    model.add("t" + std::to_string(i), DType::u8, {size}, compressible_bytes(size, i));
  }
  return model;
}

// Records the writes to shards and exports. It can refuse any that is not at the file's end, and
// its queues then do the latest write first.
class OrderOs final : public aio::ForwardingOs {
public:
  explicit OrderOs(bool strict) : ForwardingOs(aio::native_os()), strict_(strict) {}

  aio::Status make_queue(Backend, unsigned, std::unique_ptr<aio::Queue>& out) override {
    out = std::make_unique<Stack>(*this);
    return {};
  }
  aio::Status allocate(aio::Handle, std::uint64_t) override {
    return {aio::Cause::unsupported, EOPNOTSUPP, "fallocate"};
  }
  aio::Completion transfer(const aio::Operation& operation) override {
    if (operation.direction == aio::Direction::read) return ForwardingOs::transfer(operation);
    const std::lock_guard lock(mutex_);
    aio::FileStatus file;
    if (strict_ && status(operation.handle, file).ok() && file.size_bytes != operation.offset) {
      ++refusals;
      return {operation.tag, {aio::Cause::unsupported, EOPNOTSUPP, "write"}};
    }
    writes.emplace_back(operation.offset, operation.size_bytes);
    return ForwardingOs::transfer(operation);
  }
  aio::Status sync(aio::Handle handle) override {
    ++syncs;
    return ForwardingOs::sync(handle);
  }

  std::vector<std::pair<std::uint64_t, std::uint64_t>> writes;
  std::atomic<unsigned> refusals{0};
  std::atomic<unsigned> syncs{0};

private:
  class Stack final : public aio::Queue {
  public:
    explicit Stack(OrderOs& os) : os_(os) {}
    void push(const aio::Operation& operation) override { waiting_.push_back(operation); }
    aio::Status submit() override { return {}; }
    aio::Status reap(bool wait, std::vector<aio::Completion>& out) override {
      if (!wait) return {};
      if (std::exchange(first_, false)) std::this_thread::sleep_for(std::chrono::milliseconds(200));
      out.push_back(os_.transfer(waiting_.back()));
      waiting_.pop_back();
      return {};
    }

  private:
    OrderOs& os_;
    bool first_ = true; // the first wait lets more writes pile up
    std::vector<aio::Operation> waiting_;
  };

  bool strict_;
  std::mutex mutex_;
};

bool notes_order(const Statistics& statistics) {
  return std::ranges::any_of(statistics.fallbacks, [](const std::string& note) {
    return note.find("strictly in order") != std::string::npos;
  });
}

} // namespace

TEST_CASE("a shard is written in whole aligned blocks, and synced once", "[concurrent]") {
  const Scratch scratch;
  const Model model = many_blocks();
  const auto os = std::make_shared<OrderOs>(false);
  const Compression compression = GENERATE(Compression::none, Compression::zstd);
  save(model.contents, scratch / "c",
       {.io = {.block_size_bytes = wide_block, .os = os}, .compression = compression});
  check_holds(scratch / "c", model);
  CHECK(os->syncs == 2); // the other is the manifest's

  os->writes.pop_back();
  std::ranges::sort(os->writes);
  std::uint64_t end = 0;
  for (const auto& [offset, size] : os->writes) {
    REQUIRE((offset == end && offset % wide_block == 0 && size <= wide_block));
    end += size;
  }
  std::uint64_t stored = 0;
  const Reader reader(scratch / "c");
  for (const ShardInfo& shard : reader.manifest().shards) stored += shard.size_bytes;
  CHECK(end == stored);
}

TEST_CASE("a save falls back to writing in order", "[concurrent]") {
  const Scratch scratch;
  const Model model = many_blocks();
  const auto os = std::make_shared<OrderOs>(true);
  const SaveResult result =
      save(model.contents, scratch / "c",
           {.io = {.block_size_bytes = wide_block, .direct_io = false, .os = os}});
  CHECK(os->refusals > 0);
  CHECK(notes_order(result.statistics));
  check_holds(scratch / "c", model);
}

TEST_CASE("an export falls back to writing in order, and gives the same bytes", "[concurrent]") {
  const Scratch scratch;
  Model model = many_blocks();
  model.add_pieces("columns", DType::f32, {300, 400}, 4, random_bytes(480'000, 9),
                   {{{0, 0}, {300, 150}}, {{0, 150}, {300, 250}}});
  model.add("empty", DType::u8, {0}, "");
  model.contents.files.push_back({"notes.bin", model.keep(random_bytes(300'001, 8))});
  save(model.contents, scratch / "c", small_blocks(100 * page));
  const std::string name = GENERATE("m.safetensors", "m.npz", "folder");
  export_files(scratch / "c", scratch / "free" / name);
  const ExportResult result =
      export_files(scratch / "c", scratch / "ordered" / name,
                   {.io = {.block_size_bytes = page, .os = std::make_shared<OrderOs>(true)}});
  CHECK(notes_order(result.statistics));
  std::size_t count = 0;
  for (const auto& entry : fs::recursive_directory_iterator(scratch / "free")) {
    if (!entry.is_regular_file()) continue;
    const fs::path twin = scratch / "ordered" / entry.path().lexically_relative(scratch / "free");
    CHECK(same(read_file(twin), read_file(entry.path())));
    ++count;
  }
  CHECK(count == result.file_count);
}

TEST_CASE("loads use the page cache where it helps, and verify never does", "[concurrent]") {
  struct CacheOs final : aio::ForwardingOs {
    explicit CacheOs(std::shared_ptr<aio::Os> inner) : ForwardingOs(std::move(inner)) {}
    bool is_cached(aio::Handle, std::uint64_t) override { return cached; }
    bool cached = false;
  };
  const Scratch scratch;
  Model model;
  model.add_bytes("w", 40 * page, 1);
  save(model.contents, scratch / "c", small_blocks());
  const auto watched = std::make_shared<WatchedOs>();
  watched->simulates_direct_io = true;
  const auto os = std::make_shared<CacheOs>(watched);
  const auto loads_direct = [&](bool shared, const std::optional<Box>& slice = {}) {
    IoOptions io{.os = os};
    io.shared_reads = shared;
    const Reader reader(scratch / "c", io);
    const std::size_t size = slice ? slice->shape[0] : 40 * page;
    CHECK(same(load_tensor(reader, "w", size, slice), model.expected["w"].substr(0, size)));
    return reader.statistics().direct_io;
  };
  CHECK(loads_direct(false));
  CHECK(!loads_direct(true));
  CHECK(loads_direct(true, Box{{0}, {30 * page}}));
  os->cached = true;
  CHECK(!loads_direct(false));
  CHECK(verify(scratch / "c", {.os = os, .shared_reads = true}).statistics.direct_io);
}

} // namespace dscheckpoint::testing
