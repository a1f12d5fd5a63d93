#include "format/codec/fold.hpp"

#include "format/codec/block_bytes.hpp"
#include "format/endian.hpp"

#include <cstdint>

namespace dscheckpoint::format {
namespace {

constexpr std::uint64_t low_bits = 0x0101'0101'0101'0101;

// How many bytes of each eighth the vector twin does.
std::size_t vector_share(std::size_t part_bytes, InstructionSet set) {
  return set == InstructionSet::avx512 ? part_bytes / 64 * 64 : 0;
}

} // namespace

std::size_t folded_bytes(std::size_t count) { return count / 64 * 8; }

bool fold(std::span<const std::byte> plane, bool odd, std::byte* out, InstructionSet set) {
  const std::uint64_t lowest = odd ? low_bits : 0;
  const std::size_t part = folded_bytes(plane.size());
  const std::size_t done = vector_share(part, set);
  const std::byte* last = plane.data() + plane.size() - part;
  if (done > 0 && !fold_avx512(plane.data(), last, part, done, odd, out)) return false;
  std::uint64_t differing = 0;
  for (std::size_t at = done; at < part; at += 8) {
    const auto folded = load<std::uint64_t>(last + at);
    differing |= folded ^ lowest;
    for (std::size_t bit = 0; bit < 7; ++bit) {
      const auto word = load<std::uint64_t>(plane.data() + bit * part + at) ^ lowest;
      differing |= word;
      store(out + bit * part + at, word | (folded >> (bit + 1) & low_bits));
    }
  }
  copy_bytes(plane.subspan(7 * part, plane.size() - 8 * part), out + 7 * part);
  return (differing & low_bits) == 0;
}

void unfold(const std::byte* stored, bool odd, std::span<std::byte> plane, InstructionSet set) {
  const std::uint64_t lowest = odd ? low_bits : 0;
  const std::size_t part = folded_bytes(plane.size());
  const std::size_t done = vector_share(part, set);
  std::byte* last = plane.data() + plane.size() - part;
  if (done > 0) unfold_avx512(stored, part, done, odd, plane.data(), last);
  for (std::size_t at = done; at < part; at += 8) {
    std::uint64_t folded = lowest;
    for (std::size_t bit = 0; bit < 7; ++bit) {
      const auto word = load<std::uint64_t>(stored + bit * part + at);
      folded |= (word & low_bits) << (bit + 1);
      store(plane.data() + bit * part + at, (word & ~low_bits) | lowest);
    }
    store(last + at, folded);
  }
  copy_bytes({stored + 7 * part, plane.size() - 8 * part}, plane.data() + 7 * part);
}

} // namespace dscheckpoint::format
