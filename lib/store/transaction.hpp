// The objects of one save, which become a checkpoint all at once or never. A writer creates its
// objects, stages the manifest and commits. The other ranks of a group only add objects.
#pragma once

#include "store/object.hpp"

namespace dscheckpoint::store {

// Properties of the place that decide how a save should spread its writes.
struct Traits {
  bool in_memory = false;     // writes cost processor time, and never wait for a device
  bool serial_writes = false; // an object takes one write at a time, so several objects go faster
};

// Unless the commit may have happened, the destructor removes every object that the transaction
// made. On a group's rank 0 it also removes the objects that the other ranks have handed over.
class Transaction {
public:
  virtual ~Transaction() = default;

  [[nodiscard]] virtual const std::string& id() const = 0; // the names of its objects start with it
  [[nodiscard]] virtual Traits traits() const = 0;

  // Refuses, before any data is written, a path that the commit could not give to a sealed file.
  // Objects that are created afterwards are as private as a file that is at that path now.
  virtual void check_sealed_path(std::string_view /*path*/, bool /*replace*/) {}

  // Several threads may call create() at once.
  virtual std::shared_ptr<ObjectWriter> create(std::string_view name, WriteHints hints) = 0;
  // Gives `name` the content of another checkpoint's object, durably, without transferring it. The
  // clone outlasts the original. Returns false, with a fallback noted, if that cannot be done here.
  virtual bool clone(const Place& original, std::string_view name) = 0;
  virtual void
  discard(std::string_view name) = 0; // removes an object that the manifest will not name

  virtual void persist() = 0; // makes the names of the objects durable
  // Keeps the destructor from removing the objects. A rank other than 0 calls it before it reports,
  // since from then on only rank 0 knows whether they are needed. An interrupted copy calls it to
  // leave an abandoned save that a later copy can resume.
  virtual void hand_over() noexcept = 0;

  // Writes the manifest where the commit will find it. Every object must be finished.
  virtual void stage(std::string_view manifest, bool read_back) = 0;
  // Returns when the checkpoint is committed and durable, and clears away the one that it replaced.
  // Without `replace` it throws ErrorKind::exists if there is one. It fails if the transaction has
  // been taken for abandoned. It also gives the sealed files their paths.
  virtual void commit(bool replace) = 0;
};

} // namespace dscheckpoint::store
