// The values of floating-point elements, and arithmetic that turns them into other elements.
#pragma once

#include "dscheckpoint/tensor.hpp"

#include <array>

namespace dscheckpoint::format {

// The value of each code: of a dtype of at most 8 bits, and of F16.
const std::array<double, 256>& narrow_values(DType dtype);
const std::vector<float>& half_values();

// Whether it is a real floating-point type whose elements are whole bytes.
bool is_float(DType dtype);

struct Addend {
  DType dtype; // is_float() is true of it
  const std::byte* elements;
  double weight;
};

// Writes `count` elements of F16, BF16, F32 or F64: those of one addend, or the weighted mean of
// several, which is computed in double precision. It rounds as torch does: to the nearest F32, and
// from there to the nearest narrower value, with ties to even. Returns the first finite value that
// is too large for `dtype`, if there is one.
std::optional<double> combine_floats(std::span<const Addend> addends, std::size_t count,
                                     DType dtype, std::byte* out);

} // namespace dscheckpoint::format
