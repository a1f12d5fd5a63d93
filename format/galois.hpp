// Arithmetic in GF(2^8), by ISA-L. In a build without it, the functions that need it refuse.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace dscheckpoint::format::galois {

bool available();
void require(); // refuses if it is not

unsigned char inverse(unsigned char value);
std::vector<unsigned char> invert(std::vector<unsigned char> matrix, std::size_t order);

// The tables with which add_multiples() adds factors[i] * source to sums[i].
std::vector<unsigned char> multipliers(std::span<const unsigned char> factors);
void add_multiples(const std::vector<unsigned char>& tables, std::span<const std::byte> source,
                   std::span<std::byte*> sums);

// The 8x8 bit matrix with which GFNI's affine instruction multiplies a byte by `factor`.
std::uint64_t bit_matrix(unsigned char factor);

inline constexpr std::size_t batch_sources = 4;
inline constexpr std::size_t batch_sums = 4;

// Each sum gains each source times matrices[source][sum]. The members are plain arrays, because a
// file that is compiled for AVX-512 must share no inline code with the rest.
struct Batch {
  const std::byte* sources[batch_sources];
  const std::uint64_t* matrices[batch_sources];
  std::byte* sums[batch_sums];
};

// Needs InstructionSet::avx512. `size_bytes` is a multiple of 64.
void add_batch_avx512(const Batch& batch, std::size_t size_bytes);

} // namespace dscheckpoint::format::galois
