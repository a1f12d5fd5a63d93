#include "checkpoint/group/liveness.hpp"

namespace dscheckpoint::checkpoint {

bool Liveness::is_due() {
  if (Clock::now() < due_) return false;
  due_ = Clock::now() + interval_;
  return true;
}

Liveness::State Liveness::check(store::NoteBoard& board, std::uint32_t rank) {
  Record& record = records_[rank];
  std::optional<std::uint64_t> now = record.heartbeat;
  try {
    now = board.heartbeat(rank);
  } catch (const Error& error) {
    // An `incomplete` error counts as no new heartbeat. The next check tries again.
    if (error.kind() != ErrorKind::incomplete) throw;
  }
  record.quiet_checks = now == record.heartbeat ? record.quiet_checks + 1 : 0;
  record.heartbeat = now;
  if (record.quiet_checks < store::heartbeats_per_timeout) return State::living;
  return now ? State::dead : State::absent;
}

} // namespace dscheckpoint::checkpoint
