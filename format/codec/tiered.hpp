// Codec 3: byte planes in a tiered fixed-width code. It is nearly as small as Huffman coding for
// the exponents of weights, and it vectorises where Huffman decoding is serial.
#pragma once

#include "format/codec/zstd_frames.hpp"
#include "format/cpu.hpp"

#include <vector>

namespace dscheckpoint::format {

// It belongs to one thread, and keeps its working memory from block to block.
class TieredCodec {
public:
  TieredCodec() : TieredCodec(fastest_instruction_set()) {}
  explicit TieredCodec(InstructionSet set);

  // `width` is that of an element, 2 or 4. None if the result does not fit in `out`.
  std::optional<std::size_t> encode(std::span<const std::byte> block, unsigned width,
                                    std::span<std::byte> out);
  // Throws ErrorKind::damaged unless `stored` decodes to exactly `out.size()` bytes.
  void decode(std::span<const std::byte> stored, std::span<std::byte> out);

private:
  using Bytes = std::span<const std::byte>;

  [[nodiscard]] std::byte* buffer(std::size_t index);
  // Each returns the size that it has written to `out`, which has room for the plane and a byte.
  std::size_t put_plane(std::span<std::byte> plane, std::byte* out);
  std::optional<std::size_t> put_tiers(std::span<std::byte> plane, std::byte* out);
  std::optional<std::size_t> put_frame(Bytes plane, std::size_t size_to_beat, std::byte* out);
  // Returns where the plane is: still in `stored` if it is raw, and else in `spare`.
  const std::byte* take_plane(Bytes& stored, std::span<std::byte> spare);
  void take_tiers(Bytes& stored, std::span<std::byte> plane);

  InstructionSet set_;
  std::vector<std::byte> memory_;
  std::optional<Compressor> compressor_; // few blocks need these
  std::optional<Decompressor> decompressor_;
};

} // namespace dscheckpoint::format
