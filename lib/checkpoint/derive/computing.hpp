// Computes ranges of derived tensors from the sets that their recipes name.
#pragma once

#include "checkpoint/derive/derivation.hpp"

namespace dscheckpoint::checkpoint {

// The row-major bytes from `offset` on. Unless the tensor is a plain copy, they are whole elements.
struct DerivedRange {
  const DerivedTensor* tensor;
  std::uint64_t offset;
  std::span<std::byte> out;
};

// It takes at most 48 MiB beyond the reads' own buffers. The bytes may be trusted only once each of
// the sets has been confirmed. Throws ErrorKind::usage for a value that its dtype cannot hold.
void compute(aio::Context& context, std::span<const DerivedRange> ranges);

// The same for a whole tensor that is small enough for memory.
std::string compute_whole(aio::Context& context, const DerivedTensor& tensor);

} // namespace dscheckpoint::checkpoint
