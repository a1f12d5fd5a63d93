#include "store/bucket/pacing.hpp"

#include "aio/per_process.hpp"
#include "base/failure.hpp"

#include <algorithm>
#include <map>

namespace dscheckpoint::store::bucket {
namespace {

struct KnownPacers {
  std::mutex mutex;
  std::map<std::string, Pacer> all; // by place
};

Pacer& pacer_of(const std::string& place) {
  auto& known = aio::per_process<KnownPacers>();
  const std::lock_guard lock(known.mutex);
  return known.all[place];
}

} // namespace

Pacing::Pacing(const Bucket& bucket, const std::string& place)
    : bucket_(bucket), pacer_(pacer_of(place)) {}

Clock::duration Pacing::longest_gap() const {
  return Clock::duration(bucket_.settings().stall_timeout) / 30;
}

Clock::duration Pacing::longest_throttling() const { return bucket_.settings().stall_timeout * 10; }

void Pacing::heed(Patience patience) {
  try {
    bucket_.heed(patience);
  } catch (...) {
    if (patience.stop == nullptr) is_cancelled_ = true;
    throw;
  }
}

void Pacing::sleep(Clock::duration length, Patience patience) {
  for (const auto end = Clock::now() + length; Clock::now() < end;) {
    std::this_thread::sleep_until(std::min(end, Clock::now() + aio::report_interval));
    heed(patience);
  }
}

// A steady request cannot be cancelled at first, but throttling must not hold the user for minutes.
// Only the operation's own thread may look for signals, and the other threads follow it.
void Pacing::heed_while_throttled(Patience patience, Clock::time_point start) {
  constexpr std::chrono::seconds longest_steady_wait(5);
  const bool is_steady = patience.kind == Patience::Kind::steady && patience.stop == nullptr;
  if (is_steady && Clock::now() - start > longest_steady_wait) {
    if (is_cancelled_) fail(ErrorKind::interrupted, "the operation was cancelled");
    if (std::this_thread::get_id() == opener_) patience.kind = Patience::Kind::usual;
  }
  heed(patience);
}

void Pacing::wait_for_turn(Patience patience, Clock::time_point start) {
  if (patience.kind == Patience::Kind::clearing) return;
  for (Clock::duration wait; (wait = pacer_.ask()) > Clock::duration::zero();) {
    std::this_thread::sleep_for(std::min<Clock::duration>(wait, aio::report_interval));
    heed_while_throttled(patience, start);
  }
}

void Pacing::slow_down(Clock::time_point sent, Clock::duration retry_after) {
  const Clock::duration longest_hold = bucket_.settings().stall_timeout / 2;
  pacer_.slow_down(sent, std::min(retry_after, longest_hold), longest_gap());
}

} // namespace dscheckpoint::store::bucket
