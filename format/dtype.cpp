#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"
#include "dscheckpoint/tensor.hpp"

#include <algorithm>
#include <array>

namespace dscheckpoint {
namespace {

struct DTypeFacts {
  std::string_view name;
  unsigned bits;
};

// In the order of the enumeration.
constexpr std::array<DTypeFacts, 24> dtype_facts{{
    {"BOOL", 8},        {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"U8", 8},
    {"I8", 8},          {"F8_E5M2", 8}, {"F8_E4M3", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8}, {"I16", 16},    {"U16", 16},    {"F16", 16},    {"BF16", 16},
    {"I32", 32},        {"U32", 32},    {"F32", 32},    {"C64", 64},    {"F64", 64},
    {"I64", 64},        {"U64", 64},    {"C32", 32},    {"C128", 128},
}};

const DTypeFacts& facts_of(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= dtype_facts.size()) refuse("{} is not a dtype", index);
  return dtype_facts[index];
}

} // namespace

std::span<const DType> all_dtypes() {
  static constexpr auto all = [] {
    std::array<DType, dtype_facts.size()> out{};
    for (std::size_t i = 0; i < out.size(); ++i) out[i] = static_cast<DType>(i);
    return out;
  }();
  return all;
}

std::string_view to_string(DType dtype) { return facts_of(dtype).name; }

std::optional<DType> parse_dtype(std::string_view name) {
  for (const DType dtype : all_dtypes()) {
    if (to_string(dtype) == name) return dtype;
  }
  return std::nullopt;
}

unsigned element_bits(DType dtype) { return facts_of(dtype).bits; }

std::uint64_t byte_size(DType dtype, const Shape& shape) {
  check_limit("the number of dimensions", shape.size(), limits::max_rank);
  if (std::ranges::find(shape, 0U) != shape.end()) return 0;
  std::uint64_t bits = element_bits(dtype);
  for (const std::uint64_t length : shape) {
    if (length > limits::max_total_bytes * 8 / bits) {
      refuse("the shape {} is too large", shape_text(shape));
    }
    bits *= length;
  }
  if (bits % 8 != 0) {
    refuse("the shape {} of {} is not a whole number of bytes", shape_text(shape),
           to_string(dtype));
  }
  return bits / 8;
}

} // namespace dscheckpoint
