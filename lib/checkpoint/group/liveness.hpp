// Telling a slow rank from a dead one by its heartbeat. No two machines' clocks are compared.
#pragma once

#include "store/note_board.hpp"

#include <map>

namespace dscheckpoint::checkpoint {

using Clock = std::chrono::steady_clock;

// Counts the checks that found no new heartbeat, rather than the time since the last heartbeat, so
// that no rank is taken for dead when a whole job is suspended and resumed.
class Liveness {
public:
  explicit Liveness(std::chrono::milliseconds timeout)
      : interval_(Clock::duration(timeout) / store::heartbeats_per_timeout),
        due_(Clock::now() + interval_) {}

  [[nodiscard]] bool is_due(); // true once for each round of checks
  enum class State { living, absent, dead };
  State check(store::NoteBoard& board, std::uint32_t rank);

private:
  struct Record {
    std::optional<std::uint64_t> heartbeat;
    unsigned quiet_checks = 0;
  };

  Clock::duration interval_;
  Clock::time_point due_;
  std::map<std::uint32_t, Record> records_;
};

} // namespace dscheckpoint::checkpoint
