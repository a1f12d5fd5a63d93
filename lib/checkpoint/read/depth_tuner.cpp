#include "checkpoint/read/depth_tuner.hpp"

#include <algorithm>

namespace dscheckpoint::checkpoint {

DepthTuner::DepthTuner(unsigned full_depth, unsigned workers, Clock::time_point now)
    : depths_{full_depth, std::min(full_depth, std::max(3U, 16 / workers))}, workers_(workers),
      round_start_(now) {}

void DepthTuner::note_read(std::size_t size_bytes, Clock::time_point now) {
  constexpr std::size_t reads_per_worker = 24;
  constexpr std::chrono::milliseconds longest_shallow_round(15); // it may be starving the storage
  const std::lock_guard lock(mutex_);
  if (settling_count_ > 0) {
    --settling_count_;
    round_start_ = now;
    return;
  }
  round_bytes_ += size_bytes;
  const bool is_over = ++round_count_ >= reads_per_worker * workers_ ||
                       (choice_ == shallow && now - round_start_ > longest_shallow_round);
  if (!is_over || now == round_start_) return;
  end_round(static_cast<double>(round_bytes_) /
            std::chrono::duration<double>(now - round_start_).count());
  round_start_ = now;
  round_count_ = round_bytes_ = 0;
}

void DepthTuner::end_round(double bytes_per_second) {
  // Below this rate the cache makes no difference, and a trial could only lose time.
  constexpr double least_rate = 2.5e9;
  const Choice current = choice_;
  rates_[current] =
      rates_[current] == 0 ? bytes_per_second : (rates_[current] + bytes_per_second) / 2;
  // Equal rates favour the shallow depth, which takes less processor time.
  Choice next = rates_[shallow] > 0.97 * rates_[full] ? shallow : full;
  if (rates_[next] < least_rate) {
    next = full;
  } else if (rounds_until_trial_-- == 0) {
    next = next == full ? shallow : full;
    rounds_until_trial_ = trial_interval_ = std::min(2 * trial_interval_, 256U);
  }
  if (next == current) return;
  settling_count_ = depths_[current] * workers_;
  choice_ = next;
}

} // namespace dscheckpoint::checkpoint
