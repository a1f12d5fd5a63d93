// save_files() in a group, and when it is cancelled in the middle of a long read.
#include "aio/forwarding_os.hpp"
#include "support/foreign_files.hpp"
#include "unit/common.hpp"

#include <future>
#include <thread>

namespace dscheckpoint::testing {
namespace {

using Sources = std::vector<fs::path>;

std::vector<std::future<SaveResult>> save_files_on_ranks(const std::vector<Sources>& sources,
                                                         const fs::path& checkpoint) {
  std::vector<std::future<SaveResult>> ranks;
  const auto size = static_cast<std::uint32_t>(sources.size());
  for (std::uint32_t rank = 0; rank < size; ++rank) {
    SaveOptions options = small_blocks();
    options.group = std::make_shared<Group>(rank, size, "job", std::chrono::seconds(60));
    ranks.push_back(std::async(std::launch::async, [own = sources[rank], checkpoint, options] {
      return save_files(own, checkpoint, options);
    }));
  }
  return ranks;
}

// Each read by a worker takes a millisecond, and is counted.
class SlowSourceOs final : public aio::ForwardingOs {
public:
  SlowSourceOs() : ForwardingOs(aio::native_os()) {}

  aio::Completion transfer(const aio::Operation& operation) override {
    if (operation.direction == aio::Direction::read && std::this_thread::get_id() != caller_) {
      ++worker_reads;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return ForwardingOs::transfer(operation);
  }

  std::atomic<unsigned> worker_reads{0};

private:
  std::thread::id caller_ = std::this_thread::get_id();
};

TEST_CASE("the ranks of save_files make one checkpoint of all their sources",
          "[save_files][concurrent]") {
  const Scratch scratch;
  const std::string notes = random_bytes(3 * page, 1);
  write_file(scratch / "notes.txt", notes);
  write_file(scratch / "left.npy", npy_file("abc"));
  write_file(scratch / "right.npy", npy_file("defg"));
  auto ranks = save_files_on_ranks(
      {{scratch / "left.npy"}, {scratch / "right.npy", scratch / "notes.txt"}, {}},
      scratch / "ckpt");
  std::vector<SaveResult> results;
  for (auto& rank : ranks) results.push_back(rank.get());

  const Reader reader(scratch / "ckpt");
  for (const SaveResult& result : results) CHECK(result.id == reader.manifest().id);
  CHECK(load_tensor(reader, "left", 3) == "abc");
  CHECK(load_tensor(reader, "right", 4) == "defg");
  CHECK(same(load_file(reader, "notes.txt", notes.size()), notes));
  CHECK(reader.manifest().state ==
        R"({"python":{"dict":{"union":{"left":{"array":"left"},"right":{"array":"right"}}}}})");
  CHECK(results[1].statistics.bytes_read >= notes.size());
  CHECK(results[1].statistics.bytes_written >= notes.size());
}

TEST_CASE("no rank of save_files succeeds alone", "[save_files][concurrent]") {
  const Scratch scratch;
  write_file(scratch / "notes.txt", "notes");
  const std::string other = GENERATE("missing.txt", "notes.txt");
  std::vector<Sources> sources{{scratch / "notes.txt"}, {scratch / other}};
  if (GENERATE(false, true)) std::swap(sources[0], sources[1]);
  for (auto& rank : save_files_on_ranks(sources, scratch / "ckpt")) {
    const Error error = error_of([&] { static_cast<void>(rank.get()); });
    INFO(error.what());
    CHECK(mentions(error, other)); // a timeout would name only the rank
  }
  CHECK_FALSE(fs::exists(scratch / "ckpt" / "manifest.json"));
}

TEST_CASE("a cancellation ends the gathering of a slab", "[save_files][concurrent]") {
  constexpr std::size_t element_count = 5000;
  constexpr std::size_t stride = 4200; // too far apart for one read to take two
  const Scratch scratch;
  std::string pickle = torch_pickle({{"view", std::string(element_count * stride, 'x')}});
  const std::string dense = text("(I{}\nt(I1\nt", element_count * stride);
  pickle.replace(pickle.find(dense), dense.size(), text("(I{}\nt(I{}\nt", element_count, stride));
  write_file(scratch / "view.pt",
             torch_file(pickle, {{"view", std::string(element_count * stride, 'x')}}));

  const auto os = std::make_shared<SlowSourceOs>();
  const IoOptions io{.on_progress =
                         [&](const Progress&) {
                           if (os->worker_reads > 0) throw Error(ErrorKind::interrupted, "enough");
                         },
                     .os = os};
  const bool saving = GENERATE(true, false);
  const Error error = error_of([&] {
    if (saving) save_files({scratch / "view.pt"}, scratch / "ckpt", {.io = io});
    static_cast<void>(inspect(scratch / "view.pt", {.io = io, .digest = true}));
  });
  CHECK(error.faults().size() == 1);
  CHECK(error.fault().cause == "enough");
  CHECK(os->worker_reads < element_count);
  CHECK_FALSE(fs::exists(scratch / "ckpt"));
}

} // namespace
} // namespace dscheckpoint::testing
