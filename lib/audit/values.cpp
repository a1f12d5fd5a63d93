#include "audit/values.hpp"

#include "audit/batch.hpp"
#include "audit/close_floats.hpp"
#include "format/cpu.hpp"
#include "format/endian.hpp"

#include <algorithm>
#include <limits>

namespace dscheckpoint::auditing {
namespace {

using format::load;

bool is_complex(DType dtype) {
  return dtype == DType::c32 || dtype == DType::c64 || dtype == DType::c128;
}

// Tests a word of floats at once. Adding 1 to a field of all ones carries into the sign bit.
struct Sieve {
  std::uint64_t field = 0;
  std::uint64_t flipped = 0; // bits of the field that must be zero instead
  std::uint64_t sign = 0;
  std::uint64_t any_sign = 0; // the sign bits, unless they too must be set

  [[nodiscard]] bool catches(const std::byte* data, std::size_t word_count) const {
    const std::uint64_t one = field & ~(field << 1U);
    std::uint64_t caught = 0;
    for (std::size_t i = 0; i < word_count; ++i) {
      const auto word = load<std::uint64_t>(data + 8 * i);
      caught |= (((word ^ flipped) & field) + one) & (word | any_sign);
    }
    return (caught & sign) != 0;
  }
};

std::optional<Sieve> sieve_for(DType dtype) {
  constexpr std::uint64_t bytes = 0x0101'0101'0101'0101;
  constexpr std::uint64_t halves = 0x0001'0001'0001'0001;
  constexpr std::uint64_t singles = 0x0000'0001'0000'0001;
  const auto all_ones = [](std::uint64_t field, std::uint64_t sign, std::uint64_t lanes) {
    return Sieve{field * lanes, 0, sign * lanes, sign * lanes};
  };
  switch (dtype) {
  case DType::f8_e5m2: return all_ones(0x7C, 0x80, bytes);
  case DType::f8_e4m3: return all_ones(0x7F, 0x80, bytes);
  case DType::f8_e8m0: return Sieve{0x7F * bytes, 0, 0x80 * bytes, 0};
  case DType::f8_e4m3fnuz:
  case DType::f8_e5m2fnuz: return Sieve{0x7F * bytes, 0x7F * bytes, 0x80 * bytes, 0};
  case DType::f16:
  case DType::c32: return all_ones(0x7C00, 0x8000, halves);
  case DType::bf16: return all_ones(0x7F80, 0x8000, halves);
  case DType::f32:
  case DType::c64: return all_ones(0x7F80'0000, 0x8000'0000, singles);
  case DType::f64:
  case DType::c128: return all_ones(0x7FF0'0000'0000'0000, 0x8000'0000'0000'0000, 1);
  default: return std::nullopt;
  }
}

using Marks = std::array<bool, batch_elements>;

template <std::size_t Width>
void mark_unequal(const std::byte* one, const std::byte* other, std::size_t count, Marks& out) {
  for (std::size_t i = 0; i < count; ++i) {
    out[i] = std::memcmp(one + i * Width, other + i * Width, Width) != 0;
  }
}

void mark_changed_bits(unsigned bits, const std::byte* one, const std::byte* other,
                       std::size_t count, Marks& out) {
  switch (bits) {
  case 8: return mark_unequal<1>(one, other, count, out);
  case 16: return mark_unequal<2>(one, other, count, out);
  case 32: return mark_unequal<4>(one, other, count, out);
  case 64: return mark_unequal<8>(one, other, count, out);
  case 128: return mark_unequal<16>(one, other, count, out);
  default: break;
  }
  for (std::size_t i = 0; i < count; ++i) {
    out[i] = narrow_code(one, i, bits) != narrow_code(other, i, bits);
  }
}

void mark_changed_values(const Batch& one, const Batch& other, std::size_t count, Marks& out) {
  for (std::size_t i = 0; i < count; ++i) {
    out[i] = (one.real[i] != other.real[i] || one.rest[i] != other.rest[i] ||
              one.imaginary[i] != other.imaginary[i]) &&
             !(one.is_nan(i) && other.is_nan(i));
  }
}

Gap measure_batch(const Batch& one, const Batch& other, const Marks& changed, std::size_t count,
                  bool complex, double to_beat) {
  Gap gap{.largest = to_beat};
  for (std::size_t i = 0; i < count; ++i) {
    gap.changed_count += changed[i] ? 1 : 0;
    double distance = std::abs((one.real[i] - other.real[i]) + (one.rest[i] - other.rest[i]));
    if (complex) distance = std::hypot(distance, one.imaginary[i] - other.imaginary[i]);
    if (distance <= gap.largest) continue;
    distance = std::min(distance, std::numeric_limits<double>::max());
    if (!one.is_finite(i) || !other.is_finite(i)) {
      gap.nonfinite_count += changed[i] ? 1 : 0;
    } else if (distance > gap.largest) {
      gap.largest = distance;
      gap.largest_at = i;
    }
  }
  return gap;
}

float float_at_most(double value) {
  const auto nearest =
      static_cast<float>(std::min<double>(value, std::numeric_limits<float>::max()));
  return nearest > value ? std::nextafter(nearest, 0.0F) : nearest;
}

// The short way through a batch of common floats, which compilers vectorise: the count of changed
// elements. None if one is not finite or may be further apart than `bound`, as few are.
std::optional<unsigned> count_close_changes(const FloatBatch& one, const FloatBatch& other,
                                            bool by_bits, float bound) {
  unsigned bits_changed = 0;
  unsigned values_changed = 0;
  unsigned close = 0;
  for (std::size_t i = 0; i < batch_elements; ++i) {
    const float left = one[i];
    const float right = other[i];
    const float distance = left - right;
    const float right_part = left - distance;
    const float rounding =
        (left - (distance + right_part)) + (right_part - right); // Knuth's TwoSum
    close += unsigned{std::abs(distance) < bound} |
             (unsigned{std::abs(distance) == bound} & unsigned{rounding == 0});
    bits_changed +=
        unsigned{std::bit_cast<std::uint32_t>(left) != std::bit_cast<std::uint32_t>(right)};
    values_changed += unsigned{left != right};
  }
  if (close < batch_elements) return std::nullopt;
  return by_bits ? bits_changed : values_changed;
}

} // namespace

std::uint64_t element_count(DType dtype, std::uint64_t size_bytes) {
  return size_bytes * 8 / element_bits(dtype);
}

bool can_be_nonfinite(DType dtype) { return sieve_for(dtype).has_value(); }

NonfiniteCount count_nonfinite(DType dtype, std::span<const std::byte> bytes) {
  constexpr std::size_t stretch_bytes = batch_elements;
  const Sieve sieve = sieve_for(dtype).value();
  const std::size_t width = element_bits(dtype) / 8;
  NonfiniteCount found;
  std::optional<Batch> batch;
  for (std::size_t at = 0; at < bytes.size(); at += stretch_bytes) {
    const std::size_t size = std::min(stretch_bytes, bytes.size() - at);
    if (size == stretch_bytes && !sieve.catches(&bytes[at], stretch_bytes / 8)) continue;
    if (!batch) batch.emplace();
    decode_batch(dtype, &bytes[at], size / width, *batch);
    for (std::size_t i = 0; i < size / width; ++i) {
      if (!batch->is_finite(i)) ++(batch->is_nan(i) ? found.nan_count : found.inf_count);
    }
  }
  return found;
}

void Gap::merge(const Gap& run, std::uint64_t first) {
  changed_count += run.changed_count;
  nonfinite_count += run.nonfinite_count;
  if (run.largest > largest || (run.largest == largest && first + run.largest_at < largest_at)) {
    largest = run.largest;
    largest_at = first + run.largest_at;
  }
}

Gap compare_elements(const Elements& one, const Elements& other, double least) {
  const bool alike = one.dtype == other.dtype;
  if (one.bytes.empty() ||
      (alike && std::memcmp(one.bytes.data(), other.bytes.data(), one.bytes.size()) == 0)) {
    return {};
  }
  const bool complex = is_complex(one.dtype) || is_complex(other.dtype);
  const unsigned left_bits = element_bits(one.dtype);
  const unsigned right_bits = element_bits(other.dtype);
  const std::uint64_t total = element_count(one.dtype, one.bytes.size());
  const bool has_kernel =
      alike && format::has_avx2() && (one.dtype == DType::bf16 || one.dtype == DType::f32);
  Gap gap{.largest = std::nextafter(least, 0.0)};
  float bound = float_at_most(gap.largest);
  Batch left;
  Batch right;
  std::array<FloatBatch, 2> floats{};
  Marks changed{};
  for (std::uint64_t first = 0; first < total; first += batch_elements) {
    const std::size_t count = std::min<std::size_t>(batch_elements, total - first);
    const std::byte* left_data = &one.bytes[first * left_bits / 8];
    const std::byte* right_data = &other.bytes[first * right_bits / 8];
    if (has_kernel && count == batch_elements) {
      const int close = count_close_changes_avx2(left_bits / 8, left_data, right_data,
                                                 count * left_bits / 8, bound);
      gap.changed_count += std::max(close, 0);
      if (close >= 0) continue;
    }
    if (alike && std::memcmp(left_data, right_data, count * left_bits / 8) == 0) continue;
    if (count == batch_elements && decode_floats(one.dtype, left_data, floats[0]) &&
        decode_floats(other.dtype, right_data, floats[1])) {
      if (const auto close = count_close_changes(floats[0], floats[1], alike, bound)) {
        gap.changed_count += *close;
        continue;
      }
    }
    decode_batch(one.dtype, left_data, count, left);
    decode_batch(other.dtype, right_data, count, right);
    alike ? mark_changed_bits(left_bits, left_data, right_data, count, changed)
          : mark_changed_values(left, right, count, changed);
    gap.merge(measure_batch(left, right, changed, count, complex, gap.largest), first);
    bound = float_at_most(gap.largest);
  }
  if (gap.largest < least) gap.largest = 0;
  return gap;
}

} // namespace dscheckpoint::auditing
