#include "audit/batch.hpp"

#include "format/endian.hpp"

#include <algorithm>
#include <limits>

namespace dscheckpoint::auditing {
namespace {

using format::load;

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

// A sign, an exponent and a mantissa, with no code set aside for NaN or infinity.
double plain_float(unsigned code, unsigned exponent_bits, unsigned mantissa_bits, int bias) {
  const unsigned one = 1U << mantissa_bits;
  const unsigned exponent = (code >> mantissa_bits) & ((1U << exponent_bits) - 1);
  const double size = std::ldexp(code % one + (exponent == 0 ? 0 : one),
                                 static_cast<int>(std::max(exponent, 1U) - mantissa_bits) - bias);
  return (code >> (exponent_bits + mantissa_bits)) % 2 == 0 ? size : -size;
}

double half_float(unsigned code) {
  const double value = plain_float(code, 5, 10, 15);
  if ((code & 0x7C00U) != 0x7C00U) return value;
  return (code & 0x3FFU) != 0 ? not_a_number
                              : std::copysign(std::numeric_limits<double>::infinity(), value);
}

double narrow_value(DType dtype, unsigned code) {
  switch (dtype) {
  case DType::boolean: return code == 0 ? 0 : 1;
  case DType::i8: return static_cast<std::int8_t>(code);
  case DType::f4: return plain_float(code, 2, 1, 1);
  case DType::f6_e2m3: return plain_float(code, 2, 3, 1);
  case DType::f6_e3m2: return plain_float(code, 3, 2, 3);
  case DType::f8_e5m2: return half_float(code << 8U);
  case DType::f8_e4m3: return (code & 0x7FU) == 0x7F ? not_a_number : plain_float(code, 4, 3, 7);
  case DType::f8_e8m0:
    return code == 0xFF ? not_a_number : std::ldexp(1.0, static_cast<int>(code) - 127);
  case DType::f8_e4m3fnuz: return code == 0x80 ? not_a_number : plain_float(code, 4, 3, 8);
  case DType::f8_e5m2fnuz: return code == 0x80 ? not_a_number : plain_float(code, 5, 2, 16);
  default: return code;
  }
}

// The value of each code of a dtype of at most 8 bits.
const std::array<double, 256>& narrow_values(DType dtype) {
  static const auto tables = [] {
    std::vector<std::array<double, 256>> out(all_dtypes().size());
    for (const DType each : all_dtypes()) {
      for (unsigned code = 0; element_bits(each) <= 8 && code < 256; ++code) {
        out[static_cast<std::size_t>(each)][code] = narrow_value(each, code);
      }
    }
    return out;
  }();
  return tables[static_cast<std::size_t>(dtype)];
}

const std::vector<float>& half_values() {
  static const auto table = [] {
    std::vector<float> out(std::size_t{1} << 16);
    for (unsigned code = 0; code < out.size(); ++code) {
      out[code] = static_cast<float>(half_float(code));
    }
    return out;
  }();
  return table;
}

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
