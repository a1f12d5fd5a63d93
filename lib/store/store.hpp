// The seam between checkpoints and storage. tests/unit/store_test.cpp holds every store to it.
#pragma once

#include "dscheckpoint/manager.hpp"
#include "store/note_board.hpp"
#include "store/transaction.hpp"

namespace dscheckpoint::store {

enum class Presence {
  absent,
  present,
  linked,   // present, through a link
  dangling, // a link to nothing
  other,    // something that cannot hold objects, such as a file
};

// What one save has left in a place, as shown by more than names.
struct SaveTrace {
  std::string id;
  bool running = false;   // or there is no telling
  bool committed = false; // it was, at some time
  std::string version;    // it differs when the save has moved on
};

// A job's note boards from one call on. Even an empty one may hold news for a rank yet to come.
struct Spared {
  std::string job_id;
  std::uint64_t first_serial = 0;

  [[nodiscard]] bool covers(std::string_view board_name) const;
};

// A collection of garbage under way. What cannot be removed is a warning.
struct Collection {
  bool dry_run = false; // only list it
  Spared spared;
  Garbage garbage;
};

// One place that holds named, immutable objects: a checkpoint's folder, or a run's. It is cheap to
// make, holds nothing open, and does not outlive its context. Threads may share it.
class Store {
public:
  virtual ~Store() = default;

  [[nodiscard]] virtual Presence presence() = 0;
  virtual void check_present() = 0; // throws what is wrong, if the place cannot hold a checkpoint
  // The sorted names of the objects and of the places inside it.
  [[nodiscard]] virtual std::vector<std::string> list() = 0;
  // Those of the places inside it, and perhaps of objects.
  [[nodiscard]] virtual std::vector<std::string> list_places() { return list(); }
  [[nodiscard]] virtual std::optional<ObjectStatus> status(std::string_view name) = 0;
  [[nodiscard]] virtual std::shared_ptr<Object> open(std::string_view name,
                                                     ReadHints hints) = 0; // null if it is missing
  virtual std::unique_ptr<Channel> make_channel(unsigned depth, std::size_t buffer_bytes) = 0;
  // Where each read has a price, neighbouring blocks are read together up to this size.
  [[nodiscard]] virtual std::size_t joined_read_bytes() const { return 0; }

  // Begins a save, and clears away abandoned ones. It refuses, before any data is written, a place
  // that is taken or where a commit could not work.
  virtual std::unique_ptr<Transaction> begin(const Call& call, bool overwrite) = 0;
  virtual std::unique_ptr<Transaction> join(const Call& call, std::string id) = 0; // rank 0's
  virtual void check_clonable(std::string_view /*name*/) {} // throws if a clone would not last
  virtual std::unique_ptr<NoteBoard> make_board(const Call& call) = 0;

  [[nodiscard]] virtual std::vector<SaveTrace> saves() = 0;
  // The checkpoint stops being one, durably and in one step, before any of its data goes. What a
  // crash leaves is an abandoned save. Other people's objects stay.
  virtual void delete_checkpoint() = 0;
  // What abandoned saves and deletions have left. A save that is cleared away can never commit.
  virtual void collect_saves(Collection& collection) = 0;
  // Only what a group's failed save has left, once none of its ranks writes any more.
  virtual void clear_undone() {
    Collection collection;
    collect_saves(collection);
  }
  // A note board, if it is abandoned, or the tombstone of a step.
  virtual void collect_leftover(std::string_view name, Collection& collection) = 0;

  // Objects outside any transaction, for repairs and for the mark of a run. What these do survives
  // a power cut once persist() has returned.
  virtual std::shared_ptr<ObjectWriter> create(std::string_view name, WriteHints hints) = 0;
  // Gives `name` the content of `draft` in one step, and removes `draft`.
  virtual void promote(std::string_view draft, std::string_view name, bool replace) = 0;
  virtual void remove(std::string_view name) = 0; // a failure is a warning
  virtual void persist() = 0;
  // The same, also for the way to the place, after moving each sealed file that is still under its
  // own name to its path.
  virtual void publish(const Manifest& /*committed*/) { persist(); }
  // Runs `work` with the place there. If it throws, a place that was made for it goes again.
  virtual void with_place(const std::function<void()>& work) = 0;
};

// Runs `work`, which clears away old objects, and turns its Error into a warning.
void tidying(aio::Context& context, const std::function<void()>& work);

} // namespace dscheckpoint::store
