// Where the ranks of a group leave notes and heartbeats for each other, during one call.
#pragma once

#include "format/notes.hpp"
#include "store/object.hpp"

namespace dscheckpoint::store {

// A rank's place in one of its group's calls. One process alone is rank 0 of 1.
struct Call {
  std::uint32_t rank = 0;
  std::uint32_t size = 1;
  std::chrono::milliseconds timeout{};
  std::string job_id;
  std::uint64_t serial = 0;
  bool resumes =
      false; // it may clone what abandoned saves have left, so they stay until the commit
};

inline constexpr unsigned heartbeats_per_timeout = 8;

// One rank's view of the board. It only keeps notes: checkpoint::Rendezvous has the protocol.
class NoteBoard {
public:
  enum class Slot {
    broadcast, // rank 0's word on what is to be done
    report,    // one for each other rank
    verdict,   // how the call ended; any rank may post it, and the first one holds
  };

  struct Listing {
    bool has_broadcast = false;
    bool has_verdict = false;
    std::vector<std::uint32_t> reported; // given to rank 0 only
    std::vector<std::uint32_t> left;     // rank 0 learns of the others, and they of rank 0
    std::vector<std::uint32_t> entered;  // only rank 0, and only where it clears up after them
  };

  struct Departure {
    bool succeeded = false;
    bool last = false;                      // all others are known to have left
    std::vector<std::uint32_t> given_up_on; // they will not leave by themselves
  };

  virtual ~NoteBoard() = default;
  [[nodiscard]] virtual const Path& path() const = 0;
  [[nodiscard]] virtual std::chrono::milliseconds least_poll_interval() const { return {}; }

  // Whether any rank has entered the call. A rank may ask this without entering.
  [[nodiscard]] virtual bool is_in_use() { return list().has_value(); }

  // Starts this rank's heartbeat. Returns false if another process has entered as this rank.
  [[nodiscard]] virtual bool enter() = 0;
  virtual void leave(const Departure& departure) = 0; // the last to leave removes the board

  // A draft takes the space, so that a full disk cannot stop it from being posted later.
  virtual void draft(const format::Note& note) = 0;
  virtual void discard_draft() = 0;
  virtual void post(Slot slot) = 0; // the draft; it throws if the slot is taken

  virtual std::optional<Listing> list() = 0; // none if the board is gone
  // None if it is not there, or cannot be seen from here yet. `rank` says whose report.
  virtual std::optional<format::Note> read(Slot slot, std::uint32_t rank) = 0;
  // A number that changes with each of the rank's heartbeats; none if the rank is not there.
  virtual std::optional<std::uint64_t> heartbeat(std::uint32_t rank) = 0;
  [[nodiscard]] virtual bool others_have_left() = 0;
};

} // namespace dscheckpoint::store
