// The asynchronous I/O engine by itself, for files that are not checkpoints.
#pragma once

#include "dscheckpoint/error.hpp"
#include "dscheckpoint/options.hpp"

#include <filesystem>
#include <span>

namespace dscheckpoint::aio {

// Zeroed, page-aligned memory, backed by huge pages if it is large enough. A forked child does not
// inherit the mapping, which makes the buffer safe for direct I/O in a process that forks.
class Buffer {
public:
  Buffer() = default;
  explicit Buffer(std::size_t size_bytes);
  Buffer(Buffer&& other) noexcept;
  Buffer& operator=(Buffer&& other) noexcept;
  ~Buffer();

  // Locks the pages in memory, out of swap. Returns 0, or the OS error code if that fails.
  [[nodiscard]] int lock();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] std::span<std::byte> bytes() const { return {data_, size_}; }

private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
  std::uint64_t process_ = 0; // the owner's process ID; a forked child must not unmap the buffer
};

struct Outcome {
  std::uint64_t bytes_done = 0;
  std::uint64_t short_transfers = 0;
  std::vector<Fault> faults;

  [[nodiscard]] bool ok() const { return faults.empty(); }
};

// A read or write in progress. The memory that it uses must stay valid until the request is done.
// The destructor waits for the request to finish.
class [[nodiscard]] Request {
public:
  struct State;
  explicit Request(std::shared_ptr<State> state) : state_(std::move(state)) {}
  Request(Request&&) noexcept = default;
  Request& operator=(Request&& other) noexcept;
  ~Request();

  [[nodiscard]] bool done() const;
  [[nodiscard]] Outcome outcome() const; // waits, and does not throw on failure
  void wait() const;                     // waits, and throws unless every byte was transferred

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

  // These overloads copy through the engine's own buffers. Reading past the end of the file fails.
  Request read(std::uint64_t offset, std::span<std::byte> out);
  Request write(std::uint64_t offset, std::span<const std::byte> bytes);
  // These overloads transfer the first `size_bytes` of a Buffer, with no copy if `offset` is a
  // multiple of 4096.
  Request read(std::uint64_t offset, Buffer& out, std::size_t size_bytes);
  Request write(std::uint64_t offset, const Buffer& bytes, std::size_t size_bytes);

  [[nodiscard]] std::uint64_t size_bytes() const;
  // Reserves space for a new file and sets its size, where the file system can. It makes parallel
  // writes faster.
  void reserve(std::uint64_t size_bytes);
  void resize(std::uint64_t size_bytes);

  // sync() and close() wait for the file's requests, and throw if any write or sync ever failed,
  // whether or not the caller checked that request. Once sync() returns, the data is durable, and
  // so is the name of a new file.
  void sync();
  void close();

private:
  std::shared_ptr<State> state_;
};

// A set of worker threads, each with an I/O queue. The threads run until the Engine and its Streams
// are destroyed. None of the engine's objects can be used in a forked child.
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
