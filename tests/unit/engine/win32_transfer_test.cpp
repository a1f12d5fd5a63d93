// Every way in which ReadFile and WriteFile can end.
#include "unit/common.hpp"
#include "unit/win32_detour.hpp"

#include <atomic>

namespace dscheckpoint::testing {
namespace {

// What the kernel leaves in an OVERLAPPED.
constexpr ULONG_PTR nt_success = 0;
constexpr ULONG_PTR nt_end_of_file = 0xC0000011;
constexpr ULONG_PTR nt_crc_error = 0xC000003F;
constexpr ULONG_PTR nt_disk_full = 0xC000007F;

enum class Moment { call, call_and_packet, completion };

// Ends transfers as the kernel would, on the completion port that the library made last.
class FakeKernel {
public:
  void post(OVERLAPPED* overlapped, DWORD count) {
    if (!PostQueuedCompletionStatus(port_, count, 0, overlapped)) std::abort();
  }

  void complete(OVERLAPPED* overlapped, ULONG_PTR status, DWORD count) {
    HANDLE event = overlapped->hEvent;
    overlapped->InternalHigh = count;
    overlapped->Internal = status;
    event == nullptr ? post(overlapped, count) : static_cast<void>(SetEvent(event));
  }

  // A failure claims the whole count, so that only its status tells.
  BOOL fail(Moment moment, OVERLAPPED* overlapped, DWORD size, ULONG_PTR status, DWORD code) {
    if (moment != Moment::call) complete(overlapped, status, size);
    return failing_with(moment == Moment::completion ? ERROR_IO_PENDING : code);
  }

private:
  std::atomic<HANDLE> port_{nullptr};
  Detour<HANDLE, HANDLE, HANDLE, ULONG_PTR, DWORD> watch_{
      __imp_CreateIoCompletionPort,
      [this](auto real, auto... arguments) -> HANDLE { return port_ = real(arguments...); }};
};

bool is_at(const OVERLAPPED* overlapped, std::size_t offset) {
  return overlapped != nullptr && overlapped->Offset == offset;
}

Model eight_pages(std::uint64_t seed) {
  Model model;
  model.add_bytes("weight", 8 * page, seed);
  return model;
}

SaveOptions overwriting_on(Backend backend) {
  SaveOptions options = small_blocks();
  options.io.backend = backend;
  options.overwrite = true;
  return options;
}

} // namespace

TEST_CASE("a failed WriteFile fails the save, at the call or at completion", "[win32]") {
  const Backend backend = GENERATE(Backend::iocp, Backend::threads);
  const Moment moment = GENERATE(Moment::call, Moment::call_and_packet, Moment::completion);
  const Scratch scratch;
  const Model old = eight_pages(1);
  save(old.contents, scratch / "c");
  const Error error = [&] {
    FakeKernel kernel;
    const Detour writes(__imp_WriteFile, [&](auto real, HANDLE file, LPCVOID data, DWORD size,
                                             LPDWORD done, LPOVERLAPPED overlapped) {
      if (!is_at(overlapped, 3 * page)) return real(file, data, size, done, overlapped);
      return kernel.fail(moment, overlapped, size, nt_disk_full, ERROR_DISK_FULL);
    });
    return error_of([&] { save(eight_pages(2).contents, scratch / "c", overwriting_on(backend)); });
  }();
  REQUIRE(error.faults().size() == 1);
  const Fault& fault = error.fault();
  CHECK(fault.kind == ErrorKind::io);
  CHECK(fault.operation == "WriteFile");
  CHECK(fault.path.ends_with(".shard"));
  CHECK(fault.offset == 3 * page);
  CHECK(fault.bytes_done == 0);
  CHECK(fault.os_code == ERROR_DISK_FULL);
  CHECK(fault.tensors == std::vector<std::string>{"weight"});
  CHECK_FALSE(fault.cause.starts_with("Win32 error")); // the system's words, in its language
  CHECK(mentions(error, fault.cause + " (OS error 112)"));
  check_holds(scratch / "c", old);
  CHECK(names_in(scratch / "c") == committed_names(scratch / "c"));
}

TEST_CASE("a failed ReadFile fails the load, and so does the end of the file", "[win32]") {
  const Backend backend = GENERATE(Backend::iocp, Backend::threads);
  const Moment moment = GENERATE(Moment::call, Moment::call_and_packet, Moment::completion);
  const bool at_end = GENERATE(false, true);
  const Scratch scratch;
  save(eight_pages(1).contents, scratch / "c", small_blocks());
  FakeKernel kernel;
  const Detour reads(__imp_ReadFile, [&](auto real, HANDLE file, LPVOID data, DWORD size,
                                         LPDWORD done, LPOVERLAPPED overlapped) {
    if (!is_at(overlapped, 3 * page)) return real(file, data, size, done, overlapped);
    return kernel.fail(moment, overlapped, size, at_end ? nt_end_of_file : nt_crc_error,
                       at_end ? ERROR_HANDLE_EOF : ERROR_CRC);
  });
  const Reader reader(scratch / "c", {.backend = backend, .block_size_bytes = page});
  const Fault fault = error_of([&] { load_tensor(reader, "weight", 8 * page); }).fault();
  CHECK(fault.operation == "ReadFile");
  CHECK(fault.offset == 3 * page);
  CHECK(fault.bytes_done == 0);
  CHECK(fault.os_code == (at_end ? 0 : ERROR_CRC));
}

TEST_CASE("a short WriteFile is resumed, and one refused for the moment is repeated", "[win32]") {
  const Backend backend = GENERATE(Backend::iocp, Backend::threads);
  const DWORD busy = GENERATE(as<DWORD>{}, ERROR_INVALID_USER_BUFFER, ERROR_NOT_ENOUGH_MEMORY,
                              ERROR_NOT_ENOUGH_QUOTA);
  const Scratch scratch;
  const Model model = eight_pages(1);
  std::atomic<int> call_count = 0;
  const Detour writes(__imp_WriteFile, [&](auto real, HANDLE file, LPCVOID data, DWORD size,
                                           LPDWORD done, LPOVERLAPPED overlapped) {
    const int number = is_at(overlapped, 4 * page) ? ++call_count : 0;
    if (number == 1) return failing_with(busy);
    return real(file, data, number == 2 ? DWORD{page} : size, done, overlapped);
  });
  SaveOptions options = overwriting_on(backend);
  options.io.block_size_bytes = 4 * page;
  const Statistics statistics = save(model.contents, scratch / "c", options).statistics;
  CHECK(statistics.retries == 1);
  CHECK(statistics.short_transfers == 1);
  check_holds(scratch / "c", model);
}

TEST_CASE("a stray packet ends no request, and a packet reaches its own queue", "[win32]") {
  const Scratch scratch;
  FakeKernel kernel;
  const std::shared_ptr<aio::Os> os = aio::native_os();
  std::unique_ptr<aio::Queue> queue;
  std::unique_ptr<aio::Queue> other;
  REQUIRE(os->make_queue(Backend::iocp, 1, queue).ok());
  REQUIRE(os->make_queue(Backend::iocp, 1, other).ok());
  aio::Handle file = -1;
  aio::Status unused;
  REQUIRE(os->open(scratch / "file", aio::Access::create, false, file, unused).ok());
  std::string bytes(10, 'x');
  OVERLAPPED* request = nullptr;
  const auto start = [&](DWORD answer) {
    const Detour writes(__imp_WriteFile,
                        [&](auto, HANDLE, LPCVOID, DWORD, LPDWORD, LPOVERLAPPED overlapped) {
                          request = overlapped;
                          return failing_with(answer);
                        });
    queue->push({aio::Direction::write, file, 0, span_of(bytes).data(), 10, 0});
    return queue->submit().ok();
  };
  const auto reaped = [](aio::Queue& from) {
    std::vector<aio::Completion> out;
    REQUIRE(from.reap(false, out).ok());
    return out;
  };

  REQUIRE(start(ERROR_DISK_FULL));
  CHECK(reaped(*queue).at(0).status.code == ERROR_DISK_FULL);
  kernel.post(request, 10); // with nothing in flight
  CHECK(reaped(*queue).empty());

  REQUIRE(start(ERROR_IO_PENDING));
  kernel.post(request, 10); // with the next request in its place
  CHECK(reaped(*queue).empty());
  kernel.complete(request, nt_success, 7);
  CHECK(reaped(*other).empty());
  const std::vector<aio::Completion> results = reaped(*queue);
  REQUIRE(results.size() == 1);
  CHECK(results[0].status.ok());
  CHECK(results[0].bytes_done == 7);

  queue.reset();
  kernel.post(request, 10); // with its queue gone
  kernel.post(nullptr, 10);
  CHECK(reaped(*other).empty());
  CHECK(os->close(file).ok());
}

TEST_CASE("a port that cannot be made gives way to the thread pool, and says so", "[win32]") {
  const Scratch scratch;
  const Model model = eight_pages(1);
  const Detour ports(__imp_CreateIoCompletionPort, [](auto, auto...) -> HANDLE {
    SetLastError(ERROR_ACCESS_DENIED);
    return nullptr;
  });
  const Statistics statistics = save(model.contents, scratch / "c").statistics;
  CHECK(statistics.backend == Backend::threads);
  CHECK(statistics.fallbacks.at(0).find("CreateIoCompletionPort") != std::string::npos);
  check_holds(scratch / "c", model);
}

TEST_CASE("a port that fails, and a flush that fails, fail the save", "[win32]") {
  const Scratch scratch;
  const Model old = eight_pages(1);
  save(old.contents, scratch / "c");
  const auto check_fails = [&](auto& entry, const std::string& call) {
    const Detour broken(entry, [](auto, auto...) { return failing_with(ERROR_IO_DEVICE); });
    const Error error = error_of(
        [&] { save(eight_pages(2).contents, scratch / "c", overwriting_on(Backend::iocp)); });
    CHECK(error.fault().operation == call);
    CHECK(error.fault().os_code == ERROR_IO_DEVICE);
  };
  check_fails(__imp_GetQueuedCompletionStatusEx, "GetQueuedCompletionStatusEx");
  check_fails(__imp_FlushFileBuffers, "FlushFileBuffers");
  check_holds(scratch / "c", old);
  CHECK(names_in(scratch / "c") == committed_names(scratch / "c"));
}

TEST_CASE("shards are opened unbuffered, and buffered where the volume refuses that", "[win32]") {
  enum class Refusal { never, at_open, at_write };
  const Refusal refusal = GENERATE(Refusal::never, Refusal::at_open, Refusal::at_write);
  const Scratch scratch;
  const Model model = eight_pages(1);
  std::atomic<HANDLE> unbuffered = nullptr;
  Statistics statistics;
  {
    const Detour opens(__imp_CreateFileW,
                       [&](auto real, LPCWSTR name, DWORD access, DWORD share, auto security,
                           DWORD disposition, DWORD flags, HANDLE pattern) -> HANDLE {
                         constexpr DWORD wanted = FILE_FLAG_NO_BUFFERING | FILE_FLAG_OVERLAPPED;
                         const bool direct = (flags & wanted) == wanted;
                         if (direct && refusal == Refusal::at_open) {
                           SetLastError(ERROR_INVALID_PARAMETER);
                           return INVALID_HANDLE_VALUE;
                         }
                         HANDLE file =
                             real(name, access, share, security, disposition, flags, pattern);
                         if (direct || file == unbuffered) unbuffered = direct ? file : nullptr;
                         return file;
                       });
    std::atomic<int> direct_writes = 0;
    const Detour writes(__imp_WriteFile, [&](auto real, HANDLE file, auto... rest) {
      // After the header, so that blocks are in flight when it happens.
      const bool refused =
          file == unbuffered && ++direct_writes > 1 && refusal == Refusal::at_write;
      return refused ? failing_with(ERROR_INVALID_PARAMETER) : real(file, rest...);
    });
    statistics = save(model.contents, scratch / "c", small_blocks()).statistics;
    CHECK((direct_writes > 0) == (refusal != Refusal::at_open));
  }
  CHECK(statistics.backend == Backend::iocp);
  CHECK(statistics.direct_io == (refusal == Refusal::never));
  CHECK(statistics.fallbacks.size() == (refusal == Refusal::never ? 0 : 1));
  check_holds(scratch / "c", model);
}

TEST_CASE("a buffered verify still reads past the cache, in whole pages", "[win32]") {
  const Scratch scratch;
  save(eight_pages(1).contents, scratch / "c");
  std::atomic<int> ragged_count = 0;
  const Detour reads(__imp_ReadFile, [&](auto real, HANDLE file, LPVOID data, DWORD size,
                                         LPDWORD done, LPOVERLAPPED overlapped) {
    if ((reinterpret_cast<ULONG_PTR>(data) | size | overlapped->Offset) % page != 0) ++ragged_count;
    return real(file, data, size, done, overlapped);
  });
  const VerifyReport report = verify(scratch / "c", {.direct_io = false});
  CHECK(report.ok());
  CHECK(report.statistics.fallbacks.empty());
  CHECK(ragged_count == 0);
}

} // namespace dscheckpoint::testing
