// Bytes that look like a model's, for the tests of the codecs.
#pragma once

#include <bit>
#include <cstdint>
#include <random>
#include <string>

namespace dscheckpoint::testing {

inline void append_element(std::string& bytes, std::uint32_t value, std::size_t width) {
  for (std::size_t i = 0; i < width; ++i) bytes += static_cast<char>(value >> (8 * i));
}

// Normal weights as fp32 or, cut to their top half, as bf16. `mask` clears bits of the fp32.
inline std::string normal_weights(std::size_t size_bytes, std::size_t width,
                                  std::uint32_t mask = ~0U) {
  std::mt19937 generator(static_cast<unsigned>(size_bytes));
  std::normal_distribution<float> normal(0, 0.02F);
  std::string bytes;
  while (bytes.size() < size_bytes) {
    const std::uint32_t bits = std::bit_cast<std::uint32_t>(normal(generator)) & mask;
    append_element(bytes, bits >> (32 - 8 * width), width);
  }
  bytes.resize(size_bytes);
  return bytes;
}

} // namespace dscheckpoint::testing
