// Arithmetic in GF(2^8), by ISA-L. In a build without it, all but available() refuse.
#pragma once

#include <cstddef>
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

} // namespace dscheckpoint::format::galois
