// What only shards of many blocks get: syncs along the way, and aligned raw blocks.
#include "support/watched_os.hpp"
#include "unit/common.hpp"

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

SaveOptions wide_blocks(Compression compression, const std::shared_ptr<WatchedOs>& os) {
  os->pace = Pace::slow;
  return {.io = {.block_size_bytes = wide_block, .os = os}, .compression = compression};
}

} // namespace

TEST_CASE("a failed sync along the way fails the save, though the last one works", "[concurrent]") {
  const Scratch scratch;
  const Model model = many_blocks();
  for (const std::size_t failing : {1, 2}) { // the sync that is timed, and the flusher's first
    const auto os = std::make_shared<WatchedOs>();
    std::atomic<std::size_t> sync_count = 0;
    os->hook = [&](const Event& event) {
      return event.call == Call::sync && ++sync_count == failing ? Fate::fail(EIO) : Fate{};
    };
    // Holds the last block back until that sync has been made.
    struct Patient final : Source {
      void read(std::uint64_t /*offset*/, std::span<std::byte> /*out*/) const override {
        while (os->seen().syncs < awaited_syncs) std::this_thread::yield();
      }
      std::shared_ptr<WatchedOs> os;
      std::size_t awaited_syncs = 0;
    };
    const auto patient = std::make_shared<Patient>();
    patient->os = os;
    patient->awaited_syncs = failing;
    Contents contents = model.contents;
    contents.tensors.push_back({"last", DType::u8, {1}, Data(patient, 0, 1)});
    const Error error =
        error_of([&] { save(contents, scratch / "c", wide_blocks(Compression::zstd, os)); });
    CHECK(error.fault().os_code == EIO);
    CHECK(error.fault().tensors.size() == 6);
    CHECK(names_in(scratch.path()).empty());
  }
}

TEST_CASE("a save that syncs along the way round-trips", "[concurrent]") {
  const Scratch scratch;
  const Model model = many_blocks();
  SaveOptions options = wide_blocks(Compression::automatic, std::make_shared<WatchedOs>());
  options.shard_size_bytes = GENERATE(20 * wide_block, 1000 * wide_block);
  CHECK(save(model.contents, scratch / "c", options).stored_bytes < 180 * wide_block);
  check_holds(scratch / "c", model);
}

TEST_CASE("the whole blocks of a large raw shard lie at multiples of their size", "[concurrent]") {
  const Scratch scratch;
  const Model model = many_blocks();
  save(model.contents, scratch / "c",
       wide_blocks(Compression::none, std::make_shared<WatchedOs>()));
  check_holds(scratch / "c", model);
  const fs::path path = scratch / "c" / Reader(scratch / "c").manifest().shards.at(0).name;
  std::string shard = read_file(path);
  for (const auto& [name, bytes] : model.expected) {
    const std::size_t offset = shard.find(bytes.substr(39 * wide_block, wide_block));
    CHECK(offset % wide_block == 0);
  }

  shard[2 * page] = 1; // in the filler, which holds no tensor but is still under a checksum
  write_file(path, shard);
  const VerifyReport report = verify(scratch / "c");
  REQUIRE(report.faults.size() == 1);
  CHECK(report.faults[0].tensors.empty());
}

} // namespace dscheckpoint::testing
