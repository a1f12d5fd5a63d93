// Chooses how many reads each worker keeps in flight during a pass over a local disk.
//
// Slow or distant storage needs many reads in flight. A very fast disk may do better with a few,
// whose buffers then stay in the processor's cache: on one virtual disk that saves a sixth of the
// time, and on another it costs a third. So the tuner measures both depths, and uses the faster.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <mutex>

namespace dscheckpoint::checkpoint {

// Threads may share it.
class DepthTuner {
public:
  using Clock = std::chrono::steady_clock;

  // The depths are for each of the workers. The pass starts now, with the shallow one.
  DepthTuner(unsigned full_depth, unsigned workers, Clock::time_point now);

  [[nodiscard]] unsigned depth() const { return depths_[choice_]; }
  void note_read(std::size_t size_bytes, Clock::time_point now);

private:
  enum Choice : unsigned { full, shallow };

  void end_round(double bytes_per_second);

  std::array<unsigned, 2> depths_;
  unsigned workers_;
  std::atomic<Choice> choice_{shallow};

  std::mutex mutex_; // for the rest
  std::array<double, 2> rates_{};
  unsigned settling_count_ = 0; // reads that were started with the other depth, and do not count
  Clock::time_point round_start_;
  std::size_t round_count_ = 0;
  std::size_t round_bytes_ = 0;
  unsigned rounds_until_trial_ = 8;
  unsigned trial_interval_ = 16;
};

} // namespace dscheckpoint::checkpoint
