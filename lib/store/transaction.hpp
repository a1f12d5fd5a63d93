// One save's objects, which become a checkpoint all at once or never.
#pragma once

#include "store/object.hpp"

namespace dscheckpoint::store {

// What makes writing to the place fast.
struct Traits {
  bool in_memory = false;     // writes cost processor time, and never wait for a device
  bool serial_writes = false; // an object takes one write at a time, so several objects go faster
};

// Unless the commit may have happened, the destructor removes all that the transaction made. That
// of a group's rank 0 also removes what the other ranks have handed over.
class Transaction {
public:
  virtual ~Transaction() = default;

  [[nodiscard]] virtual const std::string& id() const = 0; // the names of its objects start with it
  [[nodiscard]] virtual Traits traits() const = 0;

  // Refuses, before any data is written, a path that the commit could not give to a sealed file.
  // Objects that are created afterwards are as private as a file that is at that path now.
  virtual void check_sealed_path(std::string_view /*path*/, bool /*replace*/) {}

  // Threads may call this side by side.
  virtual std::shared_ptr<ObjectWriter> create(std::string_view name, WriteHints hints) = 0;
  // Gives `name` the content of another checkpoint's object, durably, without transferring it. The
  // clone outlasts the original. Returns false, with a fallback noted, if that cannot be done here.
  virtual bool clone(const Place& original, std::string_view name) = 0;
  virtual void discard(std::string_view name) = 0; // one that the manifest will not name after all

  // A transaction that has joined another ends with these two. After the second, only rank 0 can
  // tell whether the objects are needed, so they are left to it. In one that has begun alone, the
  // second leaves them as an abandoned save, for another to resume.
  virtual void persist() = 0;
  virtual void hand_over() noexcept = 0;

  // With every object finished: does all that can be done before the commit.
  virtual void stage(std::string_view manifest, bool read_back) = 0;
  // Returns when the checkpoint is committed and durable, and clears away the one that it replaced.
  // Without `replace` it throws ErrorKind::exists if there is one. It fails if the transaction has
  // been taken for abandoned. It also gives the sealed files their paths.
  virtual void commit(bool replace) = 0;
};

} // namespace dscheckpoint::store
