// Reading and writing the objects of a Store.
#pragma once

#include "store/place.hpp"

#include <span>

namespace dscheckpoint::store {

// The storage failed to give an object's bytes, which may be lost. Any other Error, such as a
// missing permission, says nothing against them.
class Unreadable : public Error {
public:
  using Error::Error;
};

struct ObjectStatus {
  bool regular = true; // false if the name belongs to something else, such as a folder
  std::uint64_t size_bytes = 0;
  std::string version; // it differs once the object has been replaced

  bool operator==(const ObjectStatus&) const = default;
};

inline std::optional<std::uint64_t> size_in(const std::optional<ObjectStatus>& status) {
  return status ? std::optional(status->size_bytes) : std::nullopt;
}

struct ReadHints {
  bool bulk = false;         // every read is of whole pages, into page-aligned memory
  bool from_storage = false; // no read may come from a cache
  bool shared = false; // other processes on this machine read it too, so a cache is worth filling
};

// An object that is open for reading. Threads may share it.
class Object {
public:
  virtual ~Object() = default;
  [[nodiscard]] virtual const Path& path() const = 0;
  [[nodiscard]] virtual const ObjectStatus& status() const = 0; // as it was when opened
  // Fills `out`, or throws. A range past the end is ErrorKind::damaged.
  virtual void read(std::uint64_t offset, std::span<std::byte> out) = 0;
  // Whether it has been opened for `bulk` reads in a way that really needs their alignment.
  [[nodiscard]] virtual bool needs_whole_pages() const { return false; }
  // Whether it has been written in place since it was opened, which only a file can be.
  [[nodiscard]] virtual bool has_changed() const { return false; }

  [[nodiscard]] std::string read_start(std::uint64_t most_bytes);
};

bool have_same_bytes(Object& one, Object& other);

struct WriteHints {
  bool bulk = false;            // as for reads, but the last append may have any size
  std::uint64_t most_bytes = 0; // 0 if it is not known
  bool exact = false;           // the object will have that size, so less room is an error at once
  // Above 0, appends may return before they are written, and this many blocks are written at once.
  unsigned depth = 0;
  // Called at once, on any thread, when such a write fails. Later calls throw the first failure.
  std::function<void(const Fault&)> on_failure;
};

// A new object, written front to back. Threads may append side by side: each append takes the next
// place. It is destroyed before the Store or Transaction that made it.
class ObjectWriter {
public:
  using OnPlaced = std::function<void(std::uint64_t offset)>;

  virtual ~ObjectWriter() = default;
  // Returns the bytes' offset, and gives it to `on_placed` before their write can fail.
  virtual std::uint64_t append(std::span<const std::byte> bytes, const OnPlaced& on_placed) = 0;
  std::uint64_t append(std::span<const std::byte> bytes) {
    return append(bytes, [](std::uint64_t /*offset*/) {});
  }
  // Call it when no append is running. The content is whole and durable only once it returns.
  virtual void finish() = 0;
  // Whether appended bytes are waiting for the storage, so that it is the bottleneck.
  [[nodiscard]] virtual bool has_backlog() const { return false; }
};

// One worker's reads in flight, and their buffers. It serves the objects of the store that made
// it. Its destructor waits for the transfers, and runs no callback.
class Channel {
public:
  struct Outcome {
    std::span<std::byte> bytes;
    std::optional<Fault> fault;
    bool unreadable = false; // the read threw Unreadable
  };
  using Callback = std::function<void(const Outcome&)>; // runs inside a later call on the channel

  virtual ~Channel() = default;

  // Waits for room, and returns the buffer that the next transfer is to use.
  virtual std::span<std::byte> acquire() = 0;
  // `bytes` lies in the buffer just acquired, or in memory that outlives the transfer.
  virtual void read(const std::shared_ptr<Object>& object, std::uint64_t offset,
                    std::span<std::byte> bytes, Callback callback) = 0;

  virtual void drain() = 0;
  virtual void limit_reads(unsigned /*count*/) {} // may wait until fewer than that are in flight
  // Call it before reading from a further object. It waits until only a few others are still open.
  virtual void limit_open_objects() {}
};

} // namespace dscheckpoint::store
