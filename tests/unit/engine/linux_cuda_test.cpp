// GPU memory, against the stand-in driver.
#include "cuda/stand_in.hpp"
#include "unit/common.hpp"

#include <future>

namespace dscheckpoint::testing {
namespace {

// Memory of the stand-in's GPU 1. Its values arrive only when something waits for `stream`.
struct OnGpu {
  explicit OnGpu(std::string values, CUstream_st* stream = nullptr)
      : bytes(std::move(values)), memory(static_cast<char*>(stand_in_allocate(1, bytes.size()))) {
    stand_in_launch(stream, memory, bytes.data(), bytes.size());
  }

  [[nodiscard]] std::string now() const {
    std::string found(bytes.size(), '\0');
    stand_in_peek(memory, found.data(), found.size());
    return found;
  }

  [[nodiscard]] TensorData tensor(std::string name, const cuda::Transfers& gpu) const {
    return {std::move(name), DType::u8, {bytes.size()}, gpu.data(memory, bytes.size())};
  }

  std::string bytes;
  char* memory;
};

struct StandIn {
  StandIn() { stand_in_reset(); }
  ~StandIn() {
    stand_in_synchronize();
    stand_in_reset();
  }

  void check_rules_kept() const {
    CHECK(std::string(stand_in_violations()).empty());
    CHECK(stand_in_live_objects() == live_before);
    CHECK(stand_in_count("contexts on 0") == 0);
    CHECK(stand_in_count("cuMemAlloc_v2") == 0);
  }

  std::uint64_t live_before = stand_in_live_objects();
  Scratch scratch;
  fs::path path = scratch / "ckpt";
};

enum class Way { blocking, background, short_of_staging, deferred };

SaveResult save_by(Way way, Contents contents, const fs::path& path, const SaveOptions& options) {
  if (way == Way::blocking) return save(contents, path, options);
  BackgroundSaver saver({.staging_bytes = way == Way::short_of_staging ? page : 64 * page});
  Deferred deferred;
  if (way == Way::deferred) deferred.insert(contents.tensors.front().name);
  return saver.save(std::move(contents), path, options, deferred).wait();
}

Statistics load_to_gpu(const fs::path& path, const std::string& name, const OnGpu& target,
                       const std::optional<Box>& slice = {}) {
  const TensorRead request{
      name, cuda::Transfers(1, nullptr).target(target.memory, target.bytes.size()), slice};
  const Reader reader(path);
  reader.read({&request, 1});
  return reader.statistics();
}

TEST_CASE("GPU memory moves through pinned buffers, after the caller's work",
          "[cuda][concurrent]") {
  const Way way = GENERATE(Way::blocking, Way::background, Way::short_of_staging, Way::deferred);
  const Compression compression = GENERATE(Compression::none, Compression::zstd);
  const StandIn driver;
  CUstream_st* stream = stand_in_make_stream(1, false);
  std::deque<OnGpu> tensors;
  Model model;
  SaveOptions options = small_blocks(1 << 20, compression);
  options.io.block_size_bytes = 4 * page;
  {
    const cuda::Transfers gpu(1, stream);
    Contents contents;
    for (const std::size_t size : {20 * page + 5, page / 8, page / 8, page / 8, std::size_t{1}}) {
      const std::string name = std::to_string(tensors.size());
      model.expected[name] = compressible_bytes(size, tensors.size());
      contents.tensors.push_back(
          tensors.emplace_back(model.expected[name], stream).tensor(name, gpu));
    }
    gpu.follow(stream);
    save_by(way, std::move(contents), driver.path, options);
  }
  check_holds(driver.path, model);
  CHECK(stand_in_count("most in flight") >= 3);

  // What the caller has queued for the target must not land on top of the loaded values.
  const OnGpu target(std::string(tensors.front().bytes.size(), 'x'));
  load_to_gpu(driver.path, "0", target);
  CHECK(same(target.now(), model.expected["0"]));
  stand_in_synchronize();
  CHECK(same(target.now(), model.expected["0"]));
  CHECK(stand_in_count("pageable bytes") == 0);
  driver.check_rules_kept();
}

TEST_CASE("The stand-in driver shows each wait that is left out", "[cuda]") {
  const std::string skipped = GENERATE("cuStreamWaitEvent", "cuEventSynchronize");
  const StandIn driver;
  stand_in_skip(skipped.c_str());
  const OnGpu source(random_bytes(page, 1));
  save({.tensors = {source.tensor("w", cuda::Transfers(1, nullptr))}}, driver.path);
  CHECK(!same(load_tensor(Reader(driver.path), "w", page), source.bytes));
  CHECK((std::string(stand_in_violations()).find("still in flight") != std::string::npos) ==
        (skipped == "cuEventSynchronize"));
}

TEST_CASE("Staging buffers are pinned once", "[cuda]") {
  const StandIn driver;
  const OnGpu source(random_bytes(8 * page, 1));
  BackgroundSaver saver({.staging_bytes = 64 * page});
  for (const char* name : {"a", "b", "c"}) {
    saver.save({.tensors = {source.tensor("w", cuda::Transfers(1, nullptr))}},
               driver.scratch / name);
    saver.wait();
    CHECK(stand_in_count("cuMemHostRegister_v2") == 2);
  }
}

TEST_CASE("Buffers that the driver refuses to pin are used unpinned, as a fallback",
          "[cuda][concurrent]") {
  constexpr unsigned out_of_memory = 2;
  constexpr unsigned not_supported = 801;
  const Way way = GENERATE(Way::blocking, Way::background, Way::short_of_staging, Way::deferred);
  const unsigned refusal = GENERATE_COPY(out_of_memory, not_supported);
  const auto pin_fallbacks = [&](const Statistics& statistics) {
    return std::ranges::count_if(statistics.fallbacks, [&](const std::string& message) {
      return message.starts_with("buffers cannot be pinned (cuMemHostRegister_v2") &&
             message.find("(" + std::to_string(refusal) + ")") != std::string::npos;
    });
  };
  const StandIn driver;
  const OnGpu source(random_bytes(20 * page + 5, 1));
  const auto save_to = [&](const fs::path& path) {
    const Contents contents{.tensors = {source.tensor("w", cuda::Transfers(1, nullptr))}};
    return save_by(way, contents, path, small_blocks()).statistics;
  };
  CHECK(pin_fallbacks(save_to(driver.scratch / "pinned")) == 0);

  // Memory runs out after the first of a background save's buffers.
  stand_in_limit_pins(refusal == out_of_memory && way != Way::blocking ? 1 : 0, refusal);
  CHECK(pin_fallbacks(save_to(driver.path)) == 1);
  CHECK(stand_in_count("pageable bytes") > 0);
  CHECK(same(load_tensor(Reader(driver.path), "w", source.bytes.size()), source.bytes));

  const OnGpu target(std::string(source.bytes.size(), 'x'));
  CHECK(pin_fallbacks(load_to_gpu(driver.path, "w", target)) == 1);
  CHECK(same(target.now(), source.bytes));
  driver.check_rules_kept();
}

TEST_CASE("A view of GPU memory is moved as one of host memory is", "[cuda][concurrent]") {
  struct Layout {
    Shape shape;
    std::vector<std::int64_t> strides;
    bool repeats = false;
  };
  const Layout layout = GENERATE(Layout{{60, 50}, {100, 2}}, Layout{{50, 60}, {2, 100}},
                                 Layout{{60, 20}, {100, 2}}, Layout{{30, 16}, {200, 6}},
                                 Layout{{4, 5, 6, 7}, {700, 2, 100, 12}}, Layout{{0, 3}, {8, 4}},
                                 Layout{{90, 50}, {0, 4}, true}, Layout{{90, 50}, {4, 2}, true});
  const StandIn driver;
  const OnGpu source(random_bytes(6100, 1));
  const OnGpu target(random_bytes(6100, 2));
  std::string host_target = target.bytes;
  {
    const cuda::Transfers gpu(1, nullptr);
    const Data on_host = Data::strided(&source.bytes[10], 2, layout.shape, layout.strides);
    Model model;
    std::string& expected = model.expected["w"] = std::string(on_host.size_bytes(), '\0');
    on_host.read(0, span_of(expected));
    const Data on_gpu = gpu.data(source.memory + 10, 2, layout.shape, layout.strides);
    save({.tensors = {{"w", DType::u16, layout.shape, on_gpu}}}, driver.path, small_blocks());
    check_holds(driver.path, model);
    CHECK(stand_in_count("bytes to host") <= expected.size());
    if (!layout.repeats) {
      const std::vector<TensorRead> requests{
          {"w", gpu.target(target.memory + 10, 2, layout.shape, layout.strides)},
          {"w", Target::strided(&host_target[10], 2, layout.shape, layout.strides)}};
      Reader(driver.path).read(requests);
      stand_in_synchronize();
      CHECK(same(target.now(), host_target));
      CHECK(stand_in_count("bytes to device") == expected.size()); // nothing in the gaps
    }
  }
  driver.check_rules_kept();
}

TEST_CASE("A part of a transposed view is moved without the rest", "[cuda]") {
  const StandIn driver;
  const OnGpu matrix(random_bytes(30'000, 1));
  const Data on_host = Data::strided(matrix.bytes.data(), 1, {100, 300}, {1, 100});
  std::string expected(3000, '\0');
  on_host.read(600, span_of(expected));
  std::string found(expected.size(), '\0');
  cuda::Transfers(1, nullptr)
      .data(matrix.memory, 1, {100, 300}, {1, 100})
      .read(600, span_of(found));
  CHECK(same(found, expected));
  CHECK(stand_in_count("bytes to host") == found.size());
  CHECK(stand_in_count("cuMemcpy2DAsync_v2") == 1);
  driver.check_rules_kept();
}

TEST_CASE("The rows of a slice reach the GPU in one copy", "[cuda]") {
  const StandIn driver;
  Model model;
  model.add("w", DType::u8, {100, 300}, random_bytes(30'000, 1));
  save(model.contents, driver.path);
  const Box box{{5, 100}, {90, 50}};
  const OnGpu target(std::string(4500, 'x'));
  load_to_gpu(driver.path, "w", target, box);
  CHECK(same(target.now(), cut_box(model.expected["w"], {100, 300}, 1, box)));
  CHECK(stand_in_count("cuMemcpy2DAsync_v2") + stand_in_count("cuMemcpyHtoDAsync_v2") == 1);
  driver.check_rules_kept();
}

TEST_CASE("What is not that GPU's memory, or cannot be ordered, is refused", "[cuda]") {
  const StandIn driver;
  const cuda::Transfers gpu(1, nullptr);
  const auto data_error = [&](const void* memory) {
    return error_of([&] { static_cast<void>(gpu.data(memory, 8)); });
  };
  CHECK(mentions(data_error(stand_in_allocate(0, 8)), "on GPU 0, not on GPU 1"));
  CHECK(mentions(data_error(&driver), "cuPointerGetAttribute gave CUDA_ERROR_INVALID_VALUE"));
  CHECK(mentions(error_of([&] { gpu.follow(stand_in_make_stream(1, true)); }), "CUDA graph"));
  CHECK(mentions(error_of([] { static_cast<void>(cuda::Transfers(2, nullptr)); }), "cuDeviceGet"));
  CHECK(mentions(
      error_of([&] { static_cast<void>(gpu.data(stand_in_allocate(1, 8), 1, {4}, {-1})); }),
      "negative stride"));
}

TEST_CASE("A background save compares every byte of the replicas on GPUs", "[cuda][concurrent]") {
  constexpr std::size_t size = std::size_t{4} << 20;
  const std::size_t changed = GENERATE_COPY(std::size_t{2048}, size - 1, size);
  const bool diverged = changed < size;
  const StandIn driver;
  const std::string values = random_bytes(size, 1);
  std::string other = values;
  if (diverged) other[changed] ^= 1;
  std::vector<std::future<std::string>> ranks;
  for (const std::uint32_t rank : {0U, 1U, 2U}) {
    ranks.push_back(std::async(std::launch::async, [&, rank]() -> std::string {
      const OnGpu replica(rank == 2 ? other : values);
      TensorData tensor = replica.tensor("w", cuda::Transfers(1, nullptr));
      tensor.replica = {rank, 3};
      const auto group = std::make_shared<Group>(rank, 3, "job", std::chrono::seconds(60));
      try {
        BackgroundSaver().save({.tensors = {tensor}}, driver.path, {.group = group}).wait();
        return "saved";
      } catch (const Error& error) {
        return error.what();
      }
    }));
  }
  for (auto& rank : ranks) {
    const std::string said = rank.get();
    INFO(said);
    CHECK(said.find(diverged ? "differ" : "saved") != std::string::npos);
  }
  // Each rank hashes its copy through pinned buffers, and stages only its share.
  CHECK(stand_in_count("bytes to host") == 3 * size + size);
  CHECK(stand_in_count("pageable bytes") == 0);
  if (!diverged) CHECK(same(load_tensor(Reader(driver.path), "w", size), values));
  driver.check_rules_kept();
}

// Fails each driver call of `work` in turn. `check` is told whether `work` then succeeded.
void sweep_driver(const std::function<void()>& work, const std::function<void(bool)>& check) {
  // A destructor makes these, and has nobody to tell. All but the last three only it makes.
  const Names cleaning{"cuDevicePrimaryCtxRelease_v2", "cuStreamDestroy_v2",
                       "cuMemHostUnregister",          "cuCtxPushCurrent_v2",
                       "cuCtxPopCurrent_v2",           "cuThreadExchangeStreamCaptureMode"};
  std::uint64_t number = 0;
  for (;; number += sweep_stride()) {
    stand_in_reset();
    stand_in_fail_call(number);
    // On a thread of its own, whose stack of contexts a failed pop may spoil.
    const std::string said =
        std::async(std::launch::async, [&]() -> std::string {
          try {
            work();
            return "";
          } catch (const Error& error) {
            return error.kind() == ErrorKind::io ? error.what() : "another kind";
          }
        }).get();
    const std::string failed = stand_in_failed_call();
    INFO("call " << number << ", " << failed << ": " << said);
    CHECK(std::string(stand_in_violations()).empty());
    check(said.empty());
    if (failed.empty()) break;
    CHECK((said.empty() ? cleaning.contains(failed) || failed == "cuMemHostRegister_v2"
                        : said.find(failed + " gave CUDA_ERROR_UNKNOWN") != std::string::npos));
  }
  CHECK(number > 50);
}

TEST_CASE("Each driver call of a save fails it, and leaves the old checkpoint", "[cuda]") {
  const Way way = GENERATE(Way::blocking, Way::short_of_staging, Way::deferred);
  const StandIn driver;
  const OnGpu source(random_bytes(2 * page, 1));
  Model old;
  old.add_bytes("old", 10, 2);
  Model saved;
  saved.expected = {{"w", source.bytes},
                    {"t", cut_box(source.bytes, {8, 1024}, 1, {{0, 0}, {8, 4}})}};
  SaveOptions options = small_blocks();
  options.overwrite = true;
  sweep_driver(
      [&] {
        save(old.contents, driver.path, options);
        const cuda::Transfers gpu(1, nullptr);
        const Data strided = gpu.data(source.memory, 1, {8, 4}, {1024, 1});
        save_by(way, {.tensors = {source.tensor("w", gpu), {"t", DType::u8, {8, 4}, strided}}},
                driver.path, options);
      },
      [&](bool succeeded) { check_holds(driver.path, succeeded ? saved : old); });
}

TEST_CASE("Each driver call of a load fails it, and leaves no wrong byte", "[cuda]") {
  const StandIn driver;
  Model model;
  model.add_bytes("w", 3 * page, 1);
  save(model.contents, driver.path, small_blocks());
  const std::string& values = model.expected["w"];
  std::optional<OnGpu> target;
  sweep_driver([&] { load_to_gpu(driver.path, "w", target.emplace(std::string(3 * page, 'x'))); },
               [&](bool succeeded) {
                 stand_in_synchronize();
                 const std::string found = target->now();
                 for (std::size_t at = 0; at < found.size(); at += page) {
                   const std::string block = found.substr(at, page);
                   CHECK((same(block, values.substr(at, page)) ||
                          (!succeeded && same(block, std::string(page, 'x')))));
                 }
               });
}

} // namespace
} // namespace dscheckpoint::testing
