// Lossless block codecs.
#pragma once

#include "dscheckpoint/tensor.hpp"

#include <memory>

namespace dscheckpoint::format {

enum class Codec : std::uint8_t {
  raw = 0,
  zstd = 1,   // one zstd frame
  planes = 2, // floats split into byte planes, each raw or a zstd frame
  tiered = 3, // the same planes in a code that is several times faster; the manifest must say so
};

inline constexpr Codec last_codec = Codec::tiered;

bool has_tiered_code(DType dtype); // whether its exponent is a whole byte

struct Encoded {
  Codec codec;
  std::size_t size_bytes;
};

// Both belong to one thread, and keep their working memory from block to block.
class Encoder {
public:
  // `fast` uses the tiered code where that suits the block. Elsewhere it leaves raw a plane that
  // would shrink by less than a fifth.
  enum class Effort { fast, small };

  explicit Encoder(Effort effort = Effort::small);
  ~Encoder();

  // None if the result does not fit in `out`. `dtype` only guides the choice of codec.
  std::optional<Encoded> encode(std::span<const std::byte> block, DType dtype,
                                std::span<std::byte> out);

private:
  struct State;
  std::unique_ptr<State> state_;
};

class Decoder {
public:
  Decoder();
  ~Decoder();

  // Throws ErrorKind::damaged unless `stored` decodes to exactly `out.size()` bytes.
  void decode(Codec codec, std::span<const std::byte> stored, std::span<std::byte> out);

private:
  struct State;
  std::unique_ptr<State> state_;
};

} // namespace dscheckpoint::format
