// The copies that hand a load's bytes over.
#include "aio/fresh_memory.hpp"
#include "base/stream_copy.hpp"
#include "base/text.hpp"
#include "unit/common.hpp"

#include <future>

namespace dscheckpoint::testing {
namespace {

TEST_CASE("a streaming copy writes its bytes and no others, at any alignment", "[copy]") {
  const std::string source = random_bytes(100'000, 1);
  for (const std::size_t size : {0, 1, 32'767, 32'768, 32'769, 32'831, 99'000}) {
    for (std::size_t shift = 0; shift <= 64; ++shift) {
      std::string target(size + 200, '-');
      const std::string part = source.substr(shift % 7, size);
      stream_copy(bytes_of(source).subspan(shift % 7, size),
                  reinterpret_cast<std::byte*>(target.data()) + shift);
      REQUIRE((target == std::string(shift, '-') + part + std::string(200 - shift, '-')));
    }
  }
}

TEST_CASE("filling new arrays keeps what lies between them", "[copy][concurrent]") {
  constexpr std::size_t array_bytes = 700'001;
  constexpr std::size_t stride = array_bytes + 1;
  constexpr std::size_t count = 12;
  // Not one of our buffers, which would have huge pages already.
  const auto heap = std::make_unique_for_overwrite<char[]>(count * stride);
  const auto array = [&](std::size_t i) { return reinterpret_cast<std::byte*>(&heap[i * stride]); };
  aio::FreshMemory fresh;
  for (std::size_t i = 0; i < count; ++i) {
    fresh.add({array(i), array_bytes});
    heap[i * stride + array_bytes] = '|';
  }
  const auto fill = [&](std::size_t first) {
    for (std::size_t i = first; i < count; i += 2) {
      std::ranges::copy(bytes_of(random_bytes(array_bytes, i)),
                        fresh.prepare({array(i), array_bytes}).begin());
    }
  };
  auto other = std::async(std::launch::async, fill, 1);
  fill(0);
  other.get();
  for (std::size_t i = 0; i < count; ++i) {
    CHECK((std::string_view(&heap[i * stride], stride) == random_bytes(array_bytes, i) + '|'));
  }
}

} // namespace
} // namespace dscheckpoint::testing
