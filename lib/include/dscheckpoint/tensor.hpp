// Element types, shapes and boxes. Tensor bytes are always row-major and little-endian.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace dscheckpoint {

// The 22 types of safetensors, then the two complex types that it lacks.
enum class DType : std::uint8_t {
  boolean,
  f4,
  f6_e2m3,
  f6_e3m2,
  u8,
  i8,
  f8_e5m2,
  f8_e4m3,
  f8_e8m0,
  f8_e4m3fnuz,
  f8_e5m2fnuz,
  i16,
  u16,
  f16,
  bf16,
  i32,
  u32,
  f32,
  c64,
  f64,
  i64,
  u64,
  c32,
  c128,
};

std::span<const DType> all_dtypes();
std::string_view to_string(DType dtype); // "BF16": the spelling of safetensors
std::optional<DType> parse_dtype(std::string_view name);
unsigned element_bits(DType dtype);

using Shape = std::vector<std::uint64_t>; // empty for a scalar

// Throws ErrorKind::usage if the size is over a limit or is not a whole number of bytes.
std::uint64_t byte_size(DType dtype, const Shape& shape);

// The elements [start[d], start[d] + shape[d]) along each dimension d of a tensor.
struct Box {
  Shape start;
  Shape shape;

  bool operator==(const Box&) const = default;
};

} // namespace dscheckpoint
