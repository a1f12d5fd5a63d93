// Views that repeat their memory.
#include "unit/common.hpp"

namespace dscheckpoint::testing {

TEST_CASE("a view may take 16 GiB plus 64 times the memory that it views", "[slice]") {
  const std::vector<std::byte> memory(1 << 21);
  constexpr std::uint64_t most = (std::uint64_t{16} << 30) + 64;
  CHECK(Data::strided(memory.data(), 1, {most}, {0}).size_bytes() == most);
  CHECK(error_of([&] { Data::strided(memory.data(), 1, {most + 1}, {0}); }).kind() ==
        ErrorKind::usage);
  CHECK(error_of([&] {
          Data::strided(&memory[1 << 20], 1, {1 << 20, 1 << 20}, {-1, 1});
        }).kind() == ErrorKind::usage);
}

} // namespace dscheckpoint::testing
