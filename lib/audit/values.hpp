// Tensor bytes as numbers, for every dtype. No I/O.
#pragma once

#include "dscheckpoint/tensor.hpp"

namespace dscheckpoint::auditing {

std::uint64_t element_count(DType dtype, std::uint64_t size_bytes);

struct NonfiniteCount {
  std::uint64_t nan_count = 0;
  std::uint64_t inf_count = 0;
};

// False for integers, and for the floats of fewer than 8 bits.
bool can_be_nonfinite(DType dtype);
// `bytes` holds whole elements of such a dtype, at any alignment.
NonfiniteCount count_nonfinite(DType dtype, std::span<const std::byte> bytes);

// The fields mean what those of ElementDifference do.
struct Gap {
  std::uint64_t changed_count = 0;
  std::uint64_t nonfinite_count = 0;
  double largest = 0;
  std::uint64_t largest_at = 0;

  // Adds a run that starts at element `first`. The order of the calls does not matter.
  void merge(const Gap& run, std::uint64_t first);
};

struct Elements {
  DType dtype;
  std::span<const std::byte> bytes;
};

// Both hold the same number of elements. A largest difference below `least` is given as 0, which
// saves the search for it.
Gap compare_elements(const Elements& one, const Elements& other, double least = 0);

} // namespace dscheckpoint::auditing
