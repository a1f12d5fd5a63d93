#include "format/floats.hpp"

#include "format/endian.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

namespace dscheckpoint::format {
namespace {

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

constexpr std::size_t float_run_elements = 1024; // stays in the processor's first cache
template <class Real> using FloatRun = std::array<Real, float_run_elements>;

// Calls use(i, value) for `count` elements from `first` on.
template <class Use>
void for_each_float(const Addend& addend, std::size_t first, std::size_t count, Use use) {
  const std::byte* data = addend.elements + first * element_bits(addend.dtype) / 8;
  const auto loop = [&]<class Stored>(Stored /*type*/, auto value_of) {
    for (std::size_t i = 0; i < count; ++i)
      use(i, value_of(load<Stored>(data + i * sizeof(Stored))));
  };
  switch (addend.dtype) {
  case DType::f64: return loop(double(), std::identity());
  case DType::f32: return loop(float(), std::identity());
  case DType::bf16:
    return loop(std::uint16_t(),
                [](std::uint32_t code) { return std::bit_cast<float>(code << 16U); });
  case DType::f16:
    return loop(std::uint16_t(),
                [values = half_values().data()](auto code) { return values[code]; });
  default:
    return loop(std::uint8_t(),
                [&values = narrow_values(addend.dtype)](auto code) { return values[code]; });
  }
}

constexpr std::int32_t infinity_bits = 0x7F80'0000;

// These two take the bits of an F32 without its sign, and have no branch, so that loops vectorise.
std::int32_t to_bf16(std::int32_t size) {
  const std::int32_t finite = std::min(size, infinity_bits);
  return size > infinity_bits ? 0x7FC0 : (finite + 0x7FFF + ((finite >> 16) & 1)) >> 16;
}

std::int32_t to_f16(std::int32_t size) {
  constexpr std::int32_t least_normal = 113 << 23;
  const std::int32_t finite = std::min(size, 143 << 23); // which becomes infinity
  const std::int32_t normal = (finite - (112 << 23) + 0xFFF + ((finite >> 13) & 1)) >> 13;
  // Beside 0.5, the last bit of an F32 is worth the least F16, so the addition rounds.
  const std::int32_t subnormal =
      std::bit_cast<std::int32_t>(std::bit_cast<float>(finite) + 0.5F) - (126 << 23);
  const std::int32_t is_small = -static_cast<std::int32_t>(finite < least_normal);
  return (subnormal & is_small) | (normal & ~is_small) | (size > infinity_bits ? 0x200 : 0);
}

// Returns whether any result is infinite or a NaN.
template <std::int32_t (*Narrow)(std::int32_t)>
bool store_narrow(const FloatRun<float>& values, std::size_t count, std::byte* out) {
  const std::int32_t largest = Narrow(infinity_bits) - 1;
  FloatRun<std::uint16_t> codes;
  std::int32_t beyond = 0;
  for (std::size_t i = 0; i < count; ++i) {
    const auto bits = std::bit_cast<std::int32_t>(values[i]);
    const std::int32_t code = Narrow(bits & INT32_MAX);
    beyond |= largest - code;
    codes[i] = static_cast<std::uint16_t>(code | ((bits >> 16) & 0x8000));
  }
  std::memcpy(out, codes.data(), 2 * count);
  return beyond < 0;
}

bool store_floats(const FloatRun<float>& values, std::size_t count, DType dtype, std::byte* out) {
  if (dtype == DType::bf16) return store_narrow<to_bf16>(values, count, out);
  if (dtype == DType::f16) return store_narrow<to_f16>(values, count, out);
  std::memcpy(out, values.data(), 4 * count);
  std::int32_t beyond = 0;
  for (std::size_t i = 0; i < count; ++i) {
    beyond |= infinity_bits - 1 - (std::bit_cast<std::int32_t>(values[i]) & INT32_MAX);
  }
  return beyond < 0;
}

// Cuts the mantissa to 14 bits, and sets the last one if that has lost anything. Rounding the
// result to a 16-bit type then gives what a single rounding would, also for a subnormal BF16.
float rounded_to_odd(double value) {
  constexpr std::uint64_t lost = (std::uint64_t{1} << (52 - 14)) - 1;
  const auto bits = std::bit_cast<std::uint64_t>(value);
  return static_cast<float>(std::bit_cast<double>((bits | ((bits & lost) + lost)) & ~lost));
}

void weighted_mean(std::span<const Addend> addends, std::size_t first, std::size_t count,
                   FloatRun<double>& means) {
  double total = 0;
  std::fill_n(means.begin(), count, -0.0); // which keeps the sign of any zero that is added
  for (const Addend& addend : addends) {
    total += addend.weight;
    for_each_float(addend, first, count,
                   [&means, weight = addend.weight](std::size_t i, double value) {
                     means[i] += weight * value;
                   });
  }
  for (std::size_t i = 0; i < count; ++i) means[i] /= total;
}

} // namespace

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

bool is_float(DType dtype) {
  constexpr std::array floats{DType::f8_e5m2,     DType::f8_e4m3,     DType::f8_e8m0,
                              DType::f8_e4m3fnuz, DType::f8_e5m2fnuz, DType::f16,
                              DType::bf16,        DType::f32,         DType::f64};
  return std::ranges::count(floats, dtype) > 0;
}

std::optional<double> combine_floats(std::span<const Addend> addends, std::size_t count,
                                     DType dtype, std::byte* out) {
  FloatRun<double> means;
  FloatRun<float> singles;
  for (std::size_t first = 0; first < count; first += float_run_elements) {
    const std::size_t run = std::min(float_run_elements, count - first);
    std::byte* place = out + first * element_bits(dtype) / 8;
    const auto keep = [&singles](std::size_t i, auto value) {
      singles[i] = static_cast<float>(value);
    };
    if (addends.size() == 1 && addends.front().dtype != DType::f64 && dtype != DType::f64) {
      for_each_float(addends.front(), first, run, keep);
    } else {
      weighted_mean(addends, first, run, means);
      const std::span exact = std::span(means).first(run);
      if (element_bits(dtype) == 16) {
        std::ranges::transform(exact, singles.begin(),
                               [](double each) { return rounded_to_odd(each); });
      } else {
        std::ranges::transform(exact, singles.begin(),
                               [](double each) { return static_cast<float>(each); });
      }
    }
    if (dtype == DType::f64) {
      std::memcpy(place, means.data(), 8 * run);
    } else if (store_floats(singles, run, dtype, place)) {
      std::optional<double> overflow;
      weighted_mean(addends, first, run, means);
      for_each_float({dtype, place, 1}, 0, run, [&](std::size_t i, double stored) {
        if (!overflow && std::isinf(stored) && std::isfinite(means[i])) overflow = means[i];
      });
      if (overflow) return overflow;
    }
  }
  return std::nullopt;
}

} // namespace dscheckpoint::format
