// Reading and writing the objects of a Store.
#pragma once

#include "aio/context.hpp"

#include <span>

namespace dscheckpoint::store {

using aio::Path;

// The storage failed to give an object's bytes, which may be lost. Any other Error, such as a
// missing permission, says nothing against them.
class Unreadable : public Error {
public:
  using Error::Error;
};

struct ObjectStatus {
  bool regular = true; // false for what holds the name and is no object, such as a folder
  std::uint64_t size_bytes = 0;
  std::string version; // it differs once the object has been replaced

  bool operator==(const ObjectStatus&) const = default;
};

struct ReadHints {
  bool bulk = false;         // every read is of whole pages, into page-aligned memory
  bool from_storage = false; // no read may come from a cache
};

// An object that is open for reading. Threads may share it.
class Object {
public:
  virtual ~Object() = default;
  [[nodiscard]] virtual const Path& path() const = 0;
  [[nodiscard]] virtual const ObjectStatus& status() const = 0; // as it was when opened
  // Fills `out`, or throws. A range past the end is ErrorKind::damaged.
  virtual void read(std::uint64_t offset, std::span<std::byte> out) = 0;

  [[nodiscard]] std::string read_start(std::uint64_t most_bytes);
};

struct WriteHints {
  bool bulk = false;            // as for reads
  std::uint64_t most_bytes = 0; // 0 if it is not known
  bool exact = false;           // the object will have that size, so less room is an error at once
  // Only with Traits::prefers_aligned_writes, and the one exception to writing front to back: the
  // first `aligned_count` appends of `aligned_bytes` go before all the others.
  std::uint64_t aligned_bytes = 0;
  std::uint64_t aligned_count = 0;
  // If it is set, the store may make bytes durable while more are being written. A failure of that
  // comes here at once, on any thread, and finish() throws it too.
  std::function<void(const Fault&)> on_failure;
};

// A new object, written front to back. Threads may append side by side: each append takes the next
// place, and returns its offset. It is destroyed before the Store or Transaction that made it.
class ObjectWriter {
public:
  virtual ~ObjectWriter() = default;
  virtual std::uint64_t append(std::span<const std::byte> bytes) = 0;
  // With no append under way. Only when it returns is the content whole and durable.
  virtual void finish() = 0;
  // Whether the storage is still working off bytes that it has accepted.
  [[nodiscard]] virtual bool has_backlog() const { return false; }
};

// One worker's transfers in flight, and their buffers. It serves the objects of the store that made
// it. Its destructor waits for the transfers, and runs no callback.
class Channel {
public:
  struct Outcome {
    std::span<std::byte> bytes;
    std::optional<Fault> fault;
    bool unreadable = false; // the fault is that of an Unreadable
  };
  using Callback = std::function<void(const Outcome&)>; // runs inside a later call on the channel

  virtual ~Channel() = default;

  // Waits for room, and returns the buffer that the next transfer is to use.
  virtual std::span<std::byte> acquire() = 0;
  virtual void read(const std::shared_ptr<Object>& object, std::uint64_t offset,
                    std::span<std::byte> bytes, Callback callback) = 0;
  // Returns the offset. The bytes stay as they are until the callback has run.
  virtual std::uint64_t append(const std::shared_ptr<ObjectWriter>& object,
                               std::span<std::byte> bytes, Callback callback) = 0;

  virtual void poll() = 0; // handles what has finished, without waiting
  virtual void drain() = 0;
  virtual void limit_open_objects() {} // waits until going on to another would keep only a few open
  [[nodiscard]] virtual std::size_t in_flight() const = 0;
};

} // namespace dscheckpoint::store
