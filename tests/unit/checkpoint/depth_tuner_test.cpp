#include "checkpoint/read/depth_tuner.hpp"

#include "unit/common.hpp"

namespace dscheckpoint::testing {
namespace {

using checkpoint::DepthTuner;

// Returns the share of 4,000 reads of 1 MB that have the full depth, on a disk with these rates.
double share_at_full_depth(double full_gigabytes_per_second, double shallow_gigabytes_per_second) {
  constexpr unsigned full_depth = 48;
  constexpr unsigned read_count = 4000;
  DepthTuner::Clock::time_point now;
  DepthTuner tuner(full_depth, 2, now);
  unsigned full_count = 0;
  for (unsigned i = 0; i < read_count; ++i) {
    const bool is_full = tuner.depth() == full_depth;
    full_count += is_full ? 1 : 0;
    const double rate = is_full ? full_gigabytes_per_second : shallow_gigabytes_per_second;
    now += std::chrono::nanoseconds(static_cast<std::int64_t>(1e6 / rate));
    tuner.note_read(1'000'000, now);
  }
  return static_cast<double>(full_count) / read_count;
}

} // namespace

TEST_CASE("a long read spends its time at the faster depth", "[engine]") {
  CHECK(share_at_full_depth(6, 7) < 0.2);
  CHECK(share_at_full_depth(9, 6) > 0.8);
  CHECK(share_at_full_depth(5, 0.5) > 0.8); // distant storage
  CHECK(share_at_full_depth(1, 1) > 0.99);  // slow storage gets no trial
}

} // namespace dscheckpoint::testing
