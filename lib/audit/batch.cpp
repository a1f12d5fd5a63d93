#include "audit/batch.hpp"

#include "format/endian.hpp"
#include "format/floats.hpp"

#include <algorithm>

namespace dscheckpoint::auditing {
namespace {

using format::half_values;
using format::load;
using format::narrow_values;

template <class Stored, class Convert>
void decode_reals(const std::byte* data, std::size_t count, Batch& out, Convert convert) {
  for (std::size_t i = 0; i < count; ++i) {
    out.real[i] = convert(load<Stored>(data + i * sizeof(Stored)));
  }
}

template <class Stored, class Convert>
void decode_pairs(const std::byte* data, std::size_t count, Batch& out, Convert convert) {
  for (std::size_t i = 0; i < count; ++i) {
    out.real[i] = convert(load<Stored>(data + 2 * i * sizeof(Stored)));
    out.imaginary[i] = convert(load<Stored>(data + (2 * i + 1) * sizeof(Stored)));
  }
}

template <class HighHalf> void decode_long(const std::byte* data, std::size_t count, Batch& out) {
  for (std::size_t i = 0; i < count; ++i) {
    const double low = load<std::uint32_t>(data + 8 * i);
    const double high = load<HighHalf>(data + 8 * i + 4) * 0x1p32;
    out.real[i] = high + low;
    out.rest[i] = (high - out.real[i]) + low;
  }
}

} // namespace

unsigned narrow_code(const std::byte* data, std::size_t index, unsigned bits) {
  const std::size_t place = index * bits;
  auto window = std::to_integer<unsigned>(data[place / 8]);
  if (place % 8 + bits > 8) window |= std::to_integer<unsigned>(data[place / 8 + 1]) << 8U;
  return (window >> (place % 8)) & ((1U << bits) - 1);
}

void decode_batch(DType dtype, const std::byte* data, std::size_t count, Batch& out) {
  const auto exact = [](auto value) { return static_cast<double>(value); };
  const auto half = [] {
    return [values = half_values().data()](std::uint16_t code) { return values[code]; };
  };
  switch (dtype) {
  case DType::i16: return decode_reals<std::int16_t>(data, count, out, exact);
  case DType::u16: return decode_reals<std::uint16_t>(data, count, out, exact);
  case DType::i32: return decode_reals<std::int32_t>(data, count, out, exact);
  case DType::u32: return decode_reals<std::uint32_t>(data, count, out, exact);
  case DType::i64: return decode_long<std::int32_t>(data, count, out);
  case DType::u64: return decode_long<std::uint32_t>(data, count, out);
  case DType::f16: return decode_reals<std::uint16_t>(data, count, out, half());
  case DType::bf16:
    return decode_reals<std::uint16_t>(
        data, count, out, [](std::uint32_t code) { return std::bit_cast<float>(code << 16U); });
  case DType::f32: return decode_reals<float>(data, count, out, exact);
  case DType::f64: return decode_reals<double>(data, count, out, exact);
  case DType::c32: return decode_pairs<std::uint16_t>(data, count, out, half());
  case DType::c64: return decode_pairs<float>(data, count, out, exact);
  case DType::c128: return decode_pairs<double>(data, count, out, exact);
  default: break;
  }
  const auto& values = narrow_values(dtype);
  const unsigned bits = element_bits(dtype);
  for (std::size_t i = 0; i < count; ++i) out.real[i] = values[narrow_code(data, i, bits)];
}

bool decode_floats(DType dtype, const std::byte* data, FloatBatch& out) {
  if (dtype == DType::f32) {
    std::memcpy(out.data(), data, sizeof out);
    return true;
  }
  if (dtype != DType::bf16 && dtype != DType::f16) return false;
  std::array<std::uint16_t, batch_elements>
      codes; // a copy cannot overlap `out`, so loops vectorise
  std::memcpy(codes.data(), data, sizeof codes);
  if (dtype == DType::f16) {
    const float* values = half_values().data();
    for (std::size_t i = 0; i < batch_elements; ++i) out[i] = values[codes[i]];
    return true;
  }
  for (std::size_t i = 0; i < batch_elements; ++i) {
    out[i] = std::bit_cast<float>(std::uint32_t{codes[i]} << 16U);
  }
  return true;
}

} // namespace dscheckpoint::auditing
