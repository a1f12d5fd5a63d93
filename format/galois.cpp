#include "format/galois.hpp"

#include "base/failure.hpp"

#ifdef DSCHECKPOINT_HAS_ISAL
#include <isa-l/erasure_code.h>
#endif

namespace dscheckpoint::format::galois {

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
