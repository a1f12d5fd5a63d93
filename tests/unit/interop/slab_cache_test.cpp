// How often the slabs of a view are gathered.
#include "interop/import/slab_cache.hpp"

#include "support/catch.hpp"

namespace dscheckpoint::testing {
namespace {

TEST_CASE("workers that are each in a slab of their own gather each slab once", "[foreign]") {
  constexpr std::uint64_t workers = 4;
  constexpr std::uint64_t slab_bytes = 10;
  constexpr std::uint64_t share_bytes = 3 * slab_bytes;
  interop::SlabCache cache({.most_slabs = workers + 1});
  const auto view = std::make_shared<char>();
  unsigned gather_count = 0;
  for (std::uint64_t step = 0; step < share_bytes; ++step) {
    for (std::uint64_t worker = 0; worker < workers; ++worker) {
      const std::uint64_t offset = worker * share_bytes + step;
      const std::uint64_t start = offset - offset % slab_bytes;
      std::byte value{};
      cache.read({view, start, slab_bytes}, offset - start, {&value, 1}, [&](std::byte* slab) {
        ++gather_count;
        for (std::uint64_t i = 0; i < slab_bytes; ++i) slab[i] = static_cast<std::byte>(start + i);
      });
      REQUIRE(std::to_integer<std::uint64_t>(value) == offset);
    }
  }
  CHECK(gather_count == 3 * workers);
  CHECK(view.use_count() == 1); // every slab was freed once it had been read
}

} // namespace
} // namespace dscheckpoint::testing
