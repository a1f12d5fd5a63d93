// The public I/O engine, against real files that the C++ library's own streams read and write.
#include "support/watched_os.hpp"
#include "unit/common.hpp"

#include <cstring>
#include <fstream>
#include <future>

namespace dscheckpoint::testing {
namespace {

using aio::Engine;
using aio::Mode;

// What the engine asks of the OS while it writes 64 blocks with one request.
Seen watch_writing(IoOptions options) {
  const Scratch scratch;
  const auto os = std::make_shared<WatchedOs>();
  options.os = os;
  std::string bytes = random_bytes(64 * options.block_size_bytes, 1);
  Engine(options).open(scratch / "file", Mode::create).write(0, span_of(bytes)).wait();
  CHECK(same(read_file(scratch / "file"), bytes));
  return os->seen();
}

} // namespace

TEST_CASE("the engine moves any size at any offset from any address", "[engine][concurrent]") {
  constexpr std::size_t block = 2 * page;
  const Backend backend = GENERATE(Backend::automatic, Backend::threads);
  const bool direct = GENERATE(true, false);
  const Scratch scratch;
  Engine engine({.backend = backend, .block_size_bytes = block, .direct_io = direct});
  for (const std::size_t size :
       Shape{0, 1, 511, 4097, block - 1, block, block + 1, 5 * block + 3}) {
    for (const std::size_t offset : Shape{0, 1, page - 1, page}) {
      CAPTURE(to_string(backend), direct, size, offset);
      std::string expected = random_bytes(offset + size + 100, 1);
      write_file(scratch / "file", expected);
      std::string source = random_bytes(size + 3, 2);
      expected.replace(offset, size, source, 3, size);

      aio::Stream stream = engine.open(scratch / "file", Mode::update);
      CHECK(stream.write(offset, span_of(source).subspan(3)).outcome().bytes_done == size);
      std::string loaded(size + 2, '?');
      CHECK(stream.read(offset, span_of(loaded).subspan(1, size)).outcome().bytes_done == size);
      stream.close();
      CHECK(same(loaded, '?' + source.substr(3) + '?'));
      CHECK(same(read_file(scratch / "file"), expected));
    }
  }
}

TEST_CASE("every combination of engine options moves the same bytes", "[engine][concurrent]") {
  const Backend backend = GENERATE(Backend::automatic, Backend::threads);
  const Scratch scratch;
  std::string bytes = random_bytes(40 * page + 17, 3);
  for (unsigned choice = 0; choice < 64; ++choice) {
    CAPTURE(to_string(backend), choice);
    Engine engine({.backend = backend,
                   .block_size_bytes = (choice & 1) != 0 ? page : 3 * page,
                   .queue_depth = (choice & 2) != 0 ? 1U : 8U,
                   .threads = (choice & 4) != 0 ? 1U : 3U,
                   .direct_io = (choice & 8) != 0,
                   .batch_submit = (choice & 16) != 0,
                   .overlap = (choice & 32) != 0});
    const fs::path path = scratch / std::to_string(choice);
    aio::Stream stream = engine.open(path, Mode::create);
    stream.write(0, span_of(bytes)).wait();
    std::string loaded(bytes.size(), '?');
    stream.read(0, span_of(loaded)).wait();
    stream.close();
    CHECK(same(loaded, bytes));
    CHECK(same(read_file(path), bytes));
    const Statistics statistics = engine.statistics();
    CHECK(statistics.bytes_written == bytes.size());
    CHECK(statistics.bytes_read == bytes.size());
    CHECK(statistics.short_transfers == 0);
    if ((choice & 8) == 0) CHECK_FALSE(statistics.direct_io);
    if (backend == Backend::threads) CHECK(statistics.backend == Backend::threads);
  }
}

TEST_CASE("each engine option changes what the OS is asked to do", "[engine]") {
  IoOptions options{.block_size_bytes = 2 * page, .queue_depth = 8, .threads = 1};
  const Seen usual = watch_writing(options);
  CHECK(usual.transfer_bytes == 2 * page);
  CHECK(usual.in_flight == 8);
  CHECK(usual.queues == 1);
  CHECK(usual.batch > 1);
  CHECK(usual.in_flight_at_refill == 7);

  options.batch_submit = false;
  CHECK(watch_writing(options).batch == 1);
  options.overlap = false;
  CHECK(watch_writing(options).in_flight_at_refill == 0);
  options.threads = 4;
  const Seen shared = watch_writing(options);
  CHECK(shared.queues == 4);
  CHECK(shared.in_flight == 2);
}

TEST_CASE("engine options past their limits are refused", "[engine]") {
  for (const IoOptions& options :
       std::vector<IoOptions>{{.block_size_bytes = 0},
                              {.block_size_bytes = page + 1},
                              {.block_size_bytes = limits::max_block_bytes + page},
                              {.queue_depth = limits::max_queue_depth + 1},
                              {.threads = limits::max_threads + 1}}) {
    CHECK(error_of([&] { const Engine engine(options); }).kind() == ErrorKind::usage);
  }
}

TEST_CASE("a Buffer is zeroed, page-aligned, and moved without a copy", "[engine][concurrent]") {
  const std::size_t size = GENERATE(1, page + 5, (2 << 20) + 1);
  const std::uint64_t offset = GENERATE(0, 7, page);
  aio::Buffer first(size);
  const std::byte* address = first.data();
  const aio::Buffer source = std::move(first);
  CHECK(source.data() == address);
  CHECK(reinterpret_cast<std::uintptr_t>(address) % page == 0);
  REQUIRE(source.size() >= size);
  CHECK(std::memcmp(address, std::string(size, '\0').data(), size) == 0);

  const Scratch scratch;
  const std::string bytes = random_bytes(size, 4);
  std::memcpy(source.data(), bytes.data(), size);
  aio::Stream stream = Engine().open(scratch / "file", Mode::create); // outlives its Engine
  stream.write(offset, source, size).wait();
  CHECK(same(read_file(scratch / "file"), std::string(offset, '\0') + bytes));
  aio::Buffer loaded(size);
  stream.read(offset, loaded, size).wait();
  CHECK(std::memcmp(loaded.data(), bytes.data(), size) == 0);
  CHECK(error_of([&] { stream.read(0, loaded, loaded.size() + 1).wait(); }).kind() ==
        ErrorKind::usage);
}

TEST_CASE("offsets past 4 GiB do not wrap around", "[engine]") {
  const Backend backend = GENERATE(Backend::automatic, Backend::threads);
  const std::uint64_t offset = (std::uint64_t{1} << GENERATE(31, 32, 33)) - page - 5;
  const Scratch scratch;
  std::string bytes = random_bytes(4 * page, 5);
  aio::Stream stream = Engine({.backend = backend}).open(scratch / "sparse", Mode::create);
  stream.write(offset, span_of(bytes)).wait();
  CHECK(stream.size_bytes() == offset + bytes.size());

  std::string loaded(bytes.size(), '?');
  std::ifstream file(scratch / "sparse", std::ios::binary);
  REQUIRE(file.seekg(static_cast<std::streamoff>(offset)).read(loaded.data(), 4 * page));
  CHECK(same(loaded, bytes));
  stream.read(0, span_of(loaded)).wait();
  CHECK(same(loaded, std::string(bytes.size(), '\0')));
  stream.read(offset, span_of(loaded)).wait();
  CHECK(same(loaded, bytes));
  CHECK(error_of([&] { stream.write(UINT64_MAX - 1, span_of(bytes)).wait(); }).kind() ==
        ErrorKind::usage);
}

TEST_CASE("threads that share a stream and its pages lose no write", "[engine][concurrent]") {
  const Backend backend = GENERATE(Backend::automatic, Backend::threads);
  const std::size_t part = GENERATE(1000, 2 * page + 1000);
  constexpr std::size_t writers = 4;
  constexpr std::size_t parts = 100;
  const Scratch scratch;
  std::string bytes = random_bytes(parts * part, 6);
  aio::Stream stream =
      Engine({.backend = backend, .block_size_bytes = page}).open(scratch / "file", Mode::create);
  std::vector<std::future<void>> running;
  for (std::size_t writer = 0; writer < writers; ++writer) {
    running.push_back(std::async(std::launch::async, [&, writer] {
      std::vector<aio::Request> requests;
      for (std::size_t at = writer * part; at < bytes.size(); at += writers * part) {
        requests.push_back(stream.write(at, span_of(bytes).subspan(at, part)));
      }
      for (const aio::Request& request : requests) request.wait();
    }));
  }
  for (std::future<void>& writer : running) writer.get();
  stream.sync();
  stream.close();
  CHECK(same(read_file(scratch / "file"), bytes));
}

TEST_CASE("a read past the end fails alone, with the true count", "[engine][concurrent]") {
  const Backend backend = GENERATE(Backend::automatic, Backend::threads);
  const Scratch scratch;
  const std::string bytes = random_bytes(page + 100, 7);
  write_file(scratch / "file", bytes);
  Engine engine({.backend = backend});
  aio::Stream stream = engine.open(scratch / "file", Mode::read);
  std::string too_long(3 * page, '?');
  std::string fitting(page, '?');
  const aio::Request bad = stream.read(0, span_of(too_long));
  const aio::Request good = stream.read(0, span_of(fitting));

  const aio::Outcome outcome = bad.outcome();
  CHECK(bad.done());
  CHECK(outcome.bytes_done == bytes.size());
  CHECK(outcome.short_transfers > 0);
  CHECK(engine.statistics().short_transfers == outcome.short_transfers);
  const Fault fault = error_of([&] { bad.wait(); }).fault();
  CHECK(fault.kind == ErrorKind::damaged);
  CHECK(fs::path(fault.path).filename() == "file");
  CHECK(fault.offset == 0U);
  CHECK(fault.bytes_expected == 3 * page);
  CHECK(fault.bytes_done == bytes.size());

  CHECK(good.outcome().ok());
  CHECK(same(fitting, bytes.substr(0, page)));
  CHECK_NOTHROW(stream.close());
}

TEST_CASE("a failed write that nobody looked at fails sync and close", "[engine][concurrent]") {
  const Backend backend = GENERATE(Backend::automatic, Backend::threads);
  const Scratch scratch;
  write_file(scratch / "file", "before");
  aio::Stream stream = Engine({.backend = backend}).open(scratch / "file", Mode::read);
  std::string bytes(page, 'x');
  static_cast<void>(stream.write(0, span_of(bytes)));
  CHECK(error_of([&] { stream.sync(); }).kind() == ErrorKind::io);
  CHECK(error_of([&] { stream.sync(); }).fault().bytes_done == 0U);
  CHECK(error_of([&] { stream.close(); }).fault().os_code != 0);
  CHECK(read_file(scratch / "file") == "before");
}

TEST_CASE("a failed sync stays failed and is never repeated", "[engine]") {
  const Scratch scratch;
  const auto os = std::make_shared<WatchedOs>();
  aio::Stream stream = Engine({.os = os}).open(scratch / "file", Mode::create);
  const Call call = GENERATE(Call::sync, Call::sync_directory);
  os->refuse(call, EIO);
  CHECK(error_of([&] { stream.sync(); }).fault().os_code == EIO);
  os->refuse(call, 0);
  const std::size_t syncs = os->seen().syncs;
  CHECK(error_of([&] { stream.sync(); }).fault().os_code == EIO);
  CHECK(error_of([&] { stream.close(); }).fault().os_code == EIO);
  CHECK(os->seen().syncs == syncs);
}

TEST_CASE("a full disk that first shows at close is an error", "[engine]") {
  const Scratch scratch;
  const auto os = std::make_shared<WatchedOs>();
  aio::Stream stream = Engine({.os = os}).open(scratch / "file", Mode::create);
  os->refuse(Call::close, ENOSPC);
  CHECK(error_of([&] { stream.close(); }).fault().os_code == ENOSPC);
  CHECK(error_of([&] { stream.sync(); }).kind() == ErrorKind::usage);
}

TEST_CASE("open modes never destroy a file by surprise", "[engine]") {
  const Scratch scratch;
  Engine engine;
  const auto open = [&](Mode mode) { engine.open(scratch / "file", mode).close(); };
  CHECK(error_of([&] { open(Mode::read); }).kind() == ErrorKind::io);
  open(Mode::update);
  CHECK(fs::exists(scratch / "file"));
  write_file(scratch / "file", "precious");
  CHECK(error_of([&] { open(Mode::create); }).kind() == ErrorKind::exists);
  aio::Stream stream = engine.open(scratch / "file", Mode::update);
  CHECK(error_of([&] { stream.reserve(page); }).kind() == ErrorKind::usage);
  CHECK(read_file(scratch / "file") == "precious");
  stream.resize(3);
  CHECK(read_file(scratch / "file") == "pre");
}

TEST_CASE("a refused backend or direct I/O is worked around and named", "[engine][concurrent]") {
  const Scratch scratch;
  const auto os = std::make_shared<WatchedOs>();
  const int code = GENERATE(EPERM, ENOSYS, ENOMEM);
  os->hook = [code](const Event& event) {
    const bool native = event.call == Call::make_queue && event.backend != Backend::threads;
    return native ? Fate::fail(code) : Fate{.refuse_direct = true};
  };
  std::string bytes = random_bytes(3 * page, 8);
  Engine engine({.os = os});
  engine.open(scratch / "file", Mode::create).write(0, span_of(bytes)).wait();
  CHECK(same(read_file(scratch / "file"), bytes));
  const Statistics statistics = engine.statistics();
  CHECK(statistics.backend == Backend::threads);
  CHECK_FALSE(statistics.direct_io);
  REQUIRE(statistics.fallbacks.size() == 2);
  CHECK(statistics.fallbacks[0].find("thread pool") != std::string::npos);
  CHECK(statistics.fallbacks[1].find("direct I/O") != std::string::npos);

  const IoOptions insisting{.backend = os->preferred_backend(), .os = os};
  CHECK(error_of([&] { const Engine refused(insisting); }).kind() == ErrorKind::io);
}

} // namespace dscheckpoint::testing
