// A few elements of any dtype, decoded without loss.
#pragma once

#include "dscheckpoint/tensor.hpp"

#include <array>
#include <cmath>

namespace dscheckpoint::auditing {

inline constexpr std::size_t batch_elements = 256; // a whole number of bytes in every dtype

// Element i is exactly real[i] + rest[i] + imaginary[i] * i. `rest` is what a double cannot hold of
// a 64-bit integer.
struct Batch {
  std::array<double, batch_elements> real{};
  std::array<double, batch_elements> rest{};
  std::array<double, batch_elements> imaginary{};

  [[nodiscard]] bool is_nan(std::size_t i) const {
    return std::isnan(real[i]) || std::isnan(imaginary[i]);
  }
  [[nodiscard]] bool is_finite(std::size_t i) const {
    return std::isfinite(real[i]) && std::isfinite(imaginary[i]);
  }
};

// Leaves alone the parts of `out` that this dtype does not have.
void decode_batch(DType dtype, const std::byte* data, std::size_t count, Batch& out);

// The bits of an element of at most 8. Packed elements fill each byte from its lowest bit.
unsigned narrow_code(const std::byte* data, std::size_t index, unsigned bits);

using FloatBatch = std::array<float, batch_elements>;
// Decodes a full batch of F16, BF16 or F32. Returns false for any other dtype.
bool decode_floats(DType dtype, const std::byte* data, FloatBatch& out);

} // namespace dscheckpoint::auditing
