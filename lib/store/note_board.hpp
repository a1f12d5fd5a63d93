// A note board is where the ranks of a group leave messages and heartbeats for each other during
// one call. It may be a folder, a prefix in a bucket, or keys in a key-value store.
#pragma once

#include "format/notes.hpp"
#include "store/object.hpp"

namespace dscheckpoint::store {

// Describes one rank's part in one call of its group. A process alone is rank 0 of 1.
struct Call {
  std::uint32_t rank = 0;
  std::uint32_t size = 1;
  std::chrono::milliseconds timeout{};
  std::string job_id;
  std::uint64_t serial = 0; // with `job_id`, it names the call's board
  // The save may clone the objects of abandoned saves, so those must stay until it commits.
  bool resumes = false;

  // Reports travel up a tree whose root is rank 0, so that no rank reads more than about a hundred.
  // A rank and all those below it are consecutive. A group of up to 32 has only one level.
  [[nodiscard]] std::uint32_t parent() const;                // not for rank 0
  [[nodiscard]] std::vector<std::uint32_t> children() const; // in ascending order
};

inline constexpr unsigned heartbeats_per_timeout = 8;

// One rank's access to the board. It only stores notes: checkpoint::Rendezvous has the protocol.
class NoteBoard {
public:
  struct Slot {
    enum Kind {
      broadcast, // rank 0's instructions for the call
      report,    // each other rank's result
      verdict,   // how the call ended; any rank may post it, and the first one holds
    };
    Kind kind;
    // Rounds 1 to `most_questions` come before round 0, which is the call itself. In them the
    // broadcast is a question, and the reports are its answers.
    unsigned round = 0;

    // Returns "call", "part" or "verdict", or for a question "ask1" or "answer1".
    [[nodiscard]] std::string word() const;
    static std::vector<Slot> all_of(Kind kind); // the slot of each round
  };
  static constexpr unsigned most_questions = 3;

  struct Listing {
    // Sets the first three members. `is_posted` is asked about broadcasts and the verdict.
    void note_words(const std::function<bool(Slot)>& is_posted);

    bool has_broadcast = false;
    bool has_verdict = false;
    unsigned question_count = 0;
    // The ranks that have reported in the round that list() was given. They include any children
    // of this rank that have.
    std::vector<std::uint32_t> reported;
    std::vector<std::uint32_t> left;    // rank 0 learns which others have left, and they of rank 0
    std::vector<std::uint32_t> entered; // only for rank 0, and only in a key-value store
  };

  struct Departure {
    bool succeeded = false;
    bool last = false;                      // every other rank is known to have left
    std::vector<std::uint32_t> given_up_on; // ranks that timed out, and so count as gone
  };

  virtual ~NoteBoard() = default;
  [[nodiscard]] virtual const Path& path() const = 0;
  [[nodiscard]] virtual std::chrono::milliseconds least_poll_interval() const { return {}; }

  // Whether any rank has entered the call. A rank may ask this without entering.
  [[nodiscard]] virtual bool is_in_use() { return list(0).has_value(); }

  // Starts this rank's heartbeat. Returns false if another process has entered as this rank.
  [[nodiscard]] virtual bool enter() = 0;
  virtual void leave(const Departure& departure) = 0; // the last to leave removes the board

  // A note is first written as this rank's draft, so that a full disk cannot stop its posting.
  virtual void draft(const format::Note& note) = 0;
  virtual void discard_draft() = 0;
  virtual void post(Slot slot) = 0; // publishes the draft, or throws if the slot is taken

  virtual std::optional<Listing> list(unsigned round) = 0; // returns nothing if the board is gone
  // Returns nothing if the note is missing or not yet visible here. `rank` selects a report.
  virtual std::optional<format::Note> read(Slot slot, std::uint32_t rank) = 0;
  // Returns a number that changes with each heartbeat, or nothing if the rank has not entered.
  virtual std::optional<std::uint64_t> heartbeat(std::uint32_t rank) = 0;
  [[nodiscard]] virtual bool others_have_left() = 0;
};

} // namespace dscheckpoint::store
