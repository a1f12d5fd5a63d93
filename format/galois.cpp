#include "format/galois.hpp"

#include "base/failure.hpp"

#ifdef DSCHECKPOINT_HAS_ISAL
#include <isa-l/erasure_code.h>
#endif

namespace dscheckpoint::format::galois {

std::uint64_t bit_matrix(unsigned char factor) {
  constexpr unsigned polynomial = 0x11D; // ISA-L's
  std::uint64_t matrix = 0;
  unsigned product = factor; // times 2 to the power of `in_bit`
  for (unsigned in_bit = 0; in_bit < 8; ++in_bit) {
    for (unsigned out_bit = 0; out_bit < 8; ++out_bit) {
      matrix |= std::uint64_t{product >> out_bit & 1U} << (8 * (7 - out_bit) + in_bit);
    }
    product = product << 1U ^ (product >= 0x80 ? polynomial : 0);
  }
  return matrix;
}

#ifdef DSCHECKPOINT_HAS_ISAL

bool available() { return true; }

void require() {}

unsigned char inverse(unsigned char value) { return gf_inv(value); }

std::vector<unsigned char> invert(std::vector<unsigned char> matrix, std::size_t order) {
  std::vector<unsigned char> out(matrix.size());
  if (gf_invert_matrix(matrix.data(), out.data(), static_cast<int>(order)) != 0) {
    malformed("the parity's equations have no solution");
  }
  return out;
}

// ISA-L does not mark what it only reads as const.
std::vector<unsigned char> multipliers(std::span<const unsigned char> factors) {
  std::vector<unsigned char> tables(32 * factors.size());
  ec_init_tables(1, static_cast<int>(factors.size()), const_cast<unsigned char*>(factors.data()),
                 tables.data());
  return tables;
}

void add_multiples(const std::vector<unsigned char>& tables, std::span<const std::byte> source,
                   std::span<std::byte*> sums) {
  ec_encode_data_update(static_cast<int>(source.size()), 1, static_cast<int>(sums.size()), 0,
                        const_cast<unsigned char*>(tables.data()),
                        reinterpret_cast<unsigned char*>(const_cast<std::byte*>(source.data())),
                        reinterpret_cast<unsigned char**>(sums.data()));
}

#else

bool available() { return false; }

void require() {
  throw Error(Fault{.cause = "this build of dscheckpoint lacks ISA-L, which computes parity",
                    .advice = "Use a build that has it"});
}

unsigned char inverse(unsigned char /*value*/) { return require(), 0; }

std::vector<unsigned char> invert(std::vector<unsigned char> matrix, std::size_t /*order*/) {
  return require(), matrix;
}

std::vector<unsigned char> multipliers(std::span<const unsigned char> /*factors*/) {
  return require(), std::vector<unsigned char>();
}

void add_multiples(const std::vector<unsigned char>& /*tables*/,
                   std::span<const std::byte> /*source*/, std::span<std::byte*> /*sums*/) {
  require();
}

#endif

} // namespace dscheckpoint::format::galois
