#include "store/bucket/pacer.hpp"

#include "aio/system.hpp"

#include <algorithm>

namespace dscheckpoint::store::bucket {
namespace {

constexpr std::chrono::milliseconds shortest_gap(10);
constexpr std::chrono::minutes pacer_memory(1); // a refusal that is older says nothing about now

} // namespace

Pacer::Clock::duration Pacer::ask() {
  if (!is_pacing_) return {};
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  const Clock::time_point allowed = std::max(next_start_, held_until_);
  if (now < allowed) return allowed - now;
  if (now - std::max(slowed_, held_until_) > pacer_memory) gap_ = {};
  is_pacing_ = gap_ > Clock::duration::zero();
  // The random share keeps many ranks from coming back together.
  std::uint8_t share = 0;
  aio::fill_random(std::as_writable_bytes(std::span(&share, 1)));
  next_start_ = now + gap_ - gap_ * share / 512;
  return {};
}

void Pacer::slow_down(Clock::time_point started, Clock::duration hold,
                      Clock::duration longest_gap) {
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  held_until_ = std::max(held_until_, now + hold);
  is_pacing_ = true;
  if (started < slowed_) return; // the requests that were in flight together count once
  gap_ = std::clamp<Clock::duration>(2 * gap_, shortest_gap,
                                     std::max<Clock::duration>(longest_gap, shortest_gap));
  slowed_ = now;
  next_start_ = std::max(next_start_, now + gap_ / 2);
}

void Pacer::speed_up() {
  has_succeeded_ = true;
  if (!is_pacing_) return;
  const std::lock_guard lock(mutex_);
  gap_ = gap_ * 7 / 10;
  if (gap_ < shortest_gap / 10) gap_ = {};
}

} // namespace dscheckpoint::store::bucket
