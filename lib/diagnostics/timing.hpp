// What the measurements of a folder and of a bucket share.
#pragma once

#include "dscheckpoint/limits.hpp"
#include "format/endian.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <random>
#include <span>

namespace dscheckpoint::diagnostics {

using Clock = std::chrono::steady_clock;

inline constexpr std::uint64_t usual_write_bytes = 1U << 30U;

// Bytes that no storage can compress or deduplicate: noise, with each page's offset at its start.
class Pattern {
public:
  explicit Pattern(std::size_t block_bytes) : noise_(block_bytes) {
    std::mt19937_64 generator(std::random_device{}());
    for (std::size_t at = 0; at < block_bytes; at += 8) format::store(&noise_[at], generator());
  }

  void fill(std::uint64_t offset, std::span<std::byte> block) const {
    std::memcpy(block.data(), noise_.data(), block.size());
    for (std::size_t at = 0; at < block.size(); at += limits::page_bytes) {
      format::store(&block[at], offset + at);
    }
  }

private:
  std::vector<std::byte> noise_;
};

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

inline double median_of(unsigned loops, const std::function<double()>& run) {
  std::vector<double> seconds(loops);
  std::ranges::generate(seconds, run);
  std::ranges::sort(seconds);
  return (seconds[(loops - 1) / 2] + seconds[loops / 2]) / 2;
}

} // namespace dscheckpoint::diagnostics
