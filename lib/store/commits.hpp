// The commit protocol of one place: how a set of objects becomes a checkpoint all at once, how it
// stops being one, and how the remains of failed saves are cleared away. A folder commits by a
// rename and a bucket by a conditional write. tests/unit/store/store_test.cpp holds both to this
// contract.
#pragma once

#include "dscheckpoint/manager.hpp"
#include "store/note_board.hpp"
#include "store/server_habits.hpp"
#include "store/transaction.hpp"

namespace dscheckpoint::store {

// What the objects of one save show about it.
struct SaveTrace {
  std::string id;
  bool running = false;   // also true if that cannot be known
  bool committed = false; // the save committed at some time, and may have been replaced since
  std::string version;    // changes whenever the save moves to another stage
};

// The note boards that clean-up must keep: those of `job_id`, from call `first_serial` on. Even an
// empty board may hold a verdict for a rank that has yet to come.
struct Spared {
  std::string job_id;
  std::uint64_t first_serial = 0;

  [[nodiscard]] bool covers(std::string_view board_name) const;
};

// The settings and the result of a garbage collection. A failed removal is only a warning.
struct Collection {
  bool dry_run = false; // list the garbage, and remove nothing
  Spared spared;
  Garbage garbage;
};

// Like a Store, it is cheap to make, holds nothing open, and must not outlive its context.
class Commits {
public:
  virtual ~Commits() = default;

  // Begins a save, and clears away abandoned saves. Before any data is written, it refuses a place
  // that is taken or in which a commit could not work.
  virtual std::unique_ptr<Transaction> begin(const Call& call, bool overwrite) = 0;
  // Lets another rank add objects to the save that rank 0 has begun under `id`.
  virtual std::unique_ptr<Transaction> join(const Call& call, std::string id) = 0;
  // Returns the board on which ranks without a key-value store agree on a save.
  virtual std::unique_ptr<NoteBoard> make_board(const Call& call) = 0;
  // Throws if a clone of the named object would not outlast the original.
  virtual void check_clonable(std::string_view /*name*/) {}
  // Finishes a commit that was interrupted: gives each sealed file its path, and makes the
  // checkpoint and the way to it durable.
  virtual void publish(const Manifest& /*committed*/) {}
  // Returns what this process's earlier saves have shown about the place's server.
  [[nodiscard]] virtual ServerHabits habits() const { return {}; }

  [[nodiscard]] virtual std::vector<SaveTrace> saves() = 0;
  // Makes the place stop being a checkpoint, durably and in one step, before any data is removed.
  // A crash leaves an abandoned save. Objects that no save wrote stay.
  virtual void delete_checkpoint() = 0;
  // These two are for a damaged checkpoint in a place that cannot be renamed as a folder can. They
  // take every object below the place, byte for byte. If a move fails, one of the two places has
  // all the objects. `to` belongs to the same driver.
  virtual void move_unchecked(const Place& to);
  virtual void delete_unchecked();
  // Removes what abandoned saves and deletions have left. A save that is removed can never commit.
  virtual void collect_saves(Collection& collection) = 0;
  // Removes what a group's failed save has left. Call it when none of its ranks writes any more.
  virtual void clear_undone() {
    Collection collection;
    collect_saves(collection);
  }
  // Removes the named entry if it is an abandoned note board or the tombstone of a deleted step.
  virtual void collect_leftover(std::string_view name, Collection& collection) = 0;
};

// Runs `work`, which clears away old objects, and turns its Error into a warning.
void tidying(aio::Context& context, const std::function<void()>& work);

} // namespace dscheckpoint::store
