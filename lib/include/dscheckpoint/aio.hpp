// The asynchronous I/O engine by itself, for files that are not checkpoints.
#pragma once

#include "dscheckpoint/error.hpp"
#include "dscheckpoint/options.hpp"

#include <filesystem>
#include <span>

namespace dscheckpoint::aio {

// Zeroed, page-aligned memory, backed by huge pages where it is large enough. A forked child does
// not inherit it, which is what makes it safe for direct I/O.
class Buffer {
public:
  Buffer() = default;
  explicit Buffer(std::size_t size_bytes);
  Buffer(Buffer&& other) noexcept;
  Buffer& operator=(Buffer&& other) noexcept;
  ~Buffer();

  // Keeps the pages out of swap. Returns the OS code of a refusal, or 0.
  [[nodiscard]] int lock();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] std::span<std::byte> bytes() const { return {data_, size_}; }

private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
  std::uint64_t process_ = 0; // a forked child must not unmap what it was never given
};

struct Outcome {
  std::uint64_t bytes_done = 0;
  std::uint64_t short_transfers = 0;
  std::vector<Fault> faults;

  [[nodiscard]] bool ok() const { return faults.empty(); }
};

// A read or write in progress. Its memory must stay valid until it is done. Destroying it waits.
class [[nodiscard]] Request {
public:
  struct State;
  explicit Request(std::shared_ptr<State> state) : state_(std::move(state)) {}
  Request(Request&&) noexcept = default;
  Request& operator=(Request&& other) noexcept;
  ~Request();

  [[nodiscard]] bool done() const;
  [[nodiscard]] Outcome outcome() const; // waits, and does not throw on failure
  void wait() const;                     // throws unless every byte was moved

private:
  std::shared_ptr<State> state_;
};

enum class Mode {
  read,
  create, // a new file; ErrorKind::exists if there is one
  update, // read and write; created if missing, never truncated
};

// A file that an Engine opened. Threads may share it, except for close(). Offsets, sizes and
// addresses need no alignment. Requests that overlap in the file run in no defined order.
class Stream {
public:
  struct State;
  explicit Stream(std::shared_ptr<State> state) : state_(std::move(state)) {}

  // Bytes pass through the engine's own buffers. Reading past the end is a failure.
  Request read(std::uint64_t offset, std::span<std::byte> out);
  Request write(std::uint64_t offset, std::span<const std::byte> bytes);
  // The same for the start of a Buffer, with no copy if `offset` is a multiple of 4096.
  Request read(std::uint64_t offset, Buffer& out, std::size_t size_bytes);
  Request write(std::uint64_t offset, const Buffer& bytes, std::size_t size_bytes);

  [[nodiscard]] std::uint64_t size_bytes() const;
  // Reserves space for a new file and sets its size, where the file system can. It makes parallel
  // writes faster.
  void reserve(std::uint64_t size_bytes);
  void resize(std::uint64_t size_bytes);

  // Both wait for the file's requests, and throw if any write or sync ever failed, whether or not
  // its request was looked at. Data is durable, a new file's name too, once sync() returns.
  void sync();
  void close();

private:
  std::shared_ptr<State> state_;
};

// Worker threads with a queue each. They run until the Engine and its Streams are gone. None of
// these objects can be used in a forked child.
class Engine {
public:
  struct State;
  explicit Engine(const IoOptions& options = {});

  [[nodiscard]] Stream open(const std::filesystem::path& path, Mode mode);
  [[nodiscard]] Statistics statistics() const;

private:
  friend Engine engine_for_pages(const IoOptions& options, std::size_t page_bytes);
  Engine(const IoOptions& options, std::size_t page_bytes);

  std::shared_ptr<State> state_;
};

} // namespace dscheckpoint::aio
