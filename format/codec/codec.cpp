// The plane codec follows ZipNN (Hershcovitch et al., 2024): a float's exponent compresses well
// once it is parted from the mantissa, which is close to random.
#include "format/codec/codec.hpp"

#include "base/failure.hpp"
#include "format/codec/block_bytes.hpp"
#include "format/codec/planes.hpp"
#include "format/codec/tiered.hpp"
#include "format/codec/zstd_frames.hpp"
#include "format/endian.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

namespace dscheckpoint::format {
namespace {

using Bytes = std::span<const std::byte>;

constexpr std::size_t slab_bytes = std::size_t{256} << 10; // with its planes, it fits in the cache
constexpr unsigned most_planes = 4;
constexpr std::size_t length_bytes = sizeof(std::uint32_t);

// The size of one float in a block of this dtype; 0 if it is not worth taking apart.
unsigned float_width(DType dtype) {
  switch (dtype) {
  case DType::f8_e5m2:
  case DType::f8_e4m3:
  case DType::f8_e8m0:
  case DType::f8_e4m3fnuz:
  case DType::f8_e5m2fnuz: return 1;
  case DType::f16:
  case DType::bf16:
  case DType::c32: return 2;
  case DType::f32:
  case DType::c64: return 4;
  default: return 0;
  }
}

struct Sample {
  double entropy_bits = 0;
  double repeat_share = 0; // of the sampled words, those that are one byte eight times
};

Sample sample_plane(Bytes plane) {
  constexpr std::size_t most_words = 192;
  const std::size_t stride = std::max<std::size_t>(8, (plane.size() / most_words) | 1U);
  std::array<unsigned, 256> counts{};
  double words = 0;
  Sample sample;
  for (std::size_t at = 0; at + 8 <= plane.size(); at += stride, ++words) {
    for (const std::byte value : plane.subspan(at, 8)) ++counts[std::to_integer<unsigned>(value)];
    const auto word = load<std::uint64_t>(&plane[at]);
    sample.repeat_share += word == std::rotl(word, 8) ? 1 : 0;
  }
  if (words == 0) return {.entropy_bits = 8};
  for (const unsigned count : counts) {
    const auto share = static_cast<float>(count / (8 * words));
    if (count > 0) sample.entropy_bits -= share * std::log2(share);
  }
  sample.repeat_share /= words;
  return sample;
}

// The tiered code spends at least two bits on a zero, so sparse blocks are better off with zstd.
bool suits_tiers(Bytes block, DType dtype) {
  if (!has_tiered_code(dtype)) return false;
  const std::size_t width = float_width(dtype);
  const std::size_t count = block.size() / width;
  std::size_t samples = 0;
  std::size_t zeros = 0;
  for (std::size_t i = 0; i < count; i += count / 128 | 1U, ++samples) {
    zeros += (load<std::uint16_t>(&block[(i + 1) * width - 2]) & 0x7FFFU) == 0 ? 1 : 0;
  }
  return 8 * zeros < samples;
}

} // namespace

bool has_tiered_code(DType dtype) {
  return dtype == DType::bf16 || dtype == DType::f32 || dtype == DType::c64;
}

struct Encoder::State {
  // Writes a plane's length and bytes to the front of `out`, and moves `out` past them.
  bool put_plane(Bytes plane, std::span<std::byte>& out) {
    if (out.size() < length_bytes) return false;
    const std::span body = out.subspan(length_bytes);
    const Sample sample = sample_plane(plane);
    std::optional<std::size_t> size;
    if (sample.entropy_bits < most_entropy_bits) {
      // Huffman coding spends at least a bit on each byte, which long runs do not need.
      Compressor& compressor = sample.repeat_share > 0.1 ? matches : entropy_only;
      size = compressor.compress(plane, body.first(std::min(body.size(), plane.size() - 1)));
    }
    if (!size && body.size() < plane.size()) return false;
    if (!size) copy_bytes(plane, body.data());
    store(out.data(), static_cast<std::uint32_t>(size.value_or(plane.size())));
    out = body.subspan(size.value_or(plane.size()));
    return true;
  }

  std::optional<std::size_t> encode_planes(Bytes block, unsigned width, std::span<std::byte> out) {
    if (out.empty()) return std::nullopt;
    out[0] = static_cast<std::byte>(width);
    std::span rest = out.subspan(1);
    while (block.size() >= width) {
      const std::size_t count = std::min(block.size(), slab_bytes) / width;
      const Bytes slab = take(block, count * width);
      std::array<std::byte*, most_planes> planes{};
      for (unsigned i = 0; i < width; ++i) planes[i] = &scratch[i * count];
      if (width > 1) split_planes(width, slab.data(), count, planes.data());
      for (unsigned i = 0; i < width; ++i) {
        if (!put_plane(width == 1 ? slab : Bytes(planes[i], count), rest)) return std::nullopt;
      }
    }
    if (rest.size() < block.size()) return std::nullopt;
    copy_bytes(block, rest.data());
    return out.size() - rest.size() + block.size();
  }

  Effort effort;
  double most_entropy_bits = effort == Effort::fast ? 6.5 : 7.7;
  TieredCodec tiered;
  Compressor matches{Compressor::Kind::matches};
  Compressor entropy_only{Compressor::Kind::entropy_only};
  std::vector<std::byte> scratch = std::vector<std::byte>(slab_bytes);
};

Encoder::Encoder(Effort effort) : state_(new State{effort}) {}

Encoder::~Encoder() = default;

std::optional<Encoded> Encoder::encode(Bytes block, DType dtype, std::span<std::byte> out) {
  if (state_->effort == Effort::fast && suits_tiers(block, dtype)) {
    const auto size = state_->tiered.encode(block, float_width(dtype), out);
    return size ? std::optional(Encoded{Codec::tiered, *size}) : std::nullopt;
  }
  if (const unsigned width = float_width(dtype); width != 0) {
    const auto size = state_->encode_planes(block, width, out);
    if (size) return Encoded{Codec::planes, *size};
  }
  const auto size = state_->matches.compress(block, out);
  return size ? std::optional(Encoded{Codec::zstd, *size}) : std::nullopt;
}

struct Decoder::State {
  // Returns where the plane is: still in `stored` if it is raw, and else in `spare`.
  const std::byte* take_plane(Bytes& stored, std::span<std::byte> spare) const {
    const Bytes body = take(stored, load<std::uint32_t>(take(stored, length_bytes).data()));
    if (body.size() == spare.size()) return body.data();
    frames.decompress(body, spare);
    return spare.data();
  }

  void decode_planes(Bytes stored, std::span<std::byte> out) {
    const auto width = std::to_integer<unsigned>(take(stored, 1)[0]);
    if (width != 1 && width != 2 && width != 4) malformed("the block has {} planes", width);
    while (out.size() >= width) {
      const std::size_t count = std::min(out.size(), slab_bytes) / width;
      std::array<const std::byte*, most_planes> planes{};
      for (unsigned i = 0; i < width; ++i) {
        planes[i] = take_plane(stored, std::span(scratch).subspan(i * count, count));
      }
      if (width == 1) {
        copy_bytes({planes[0], count}, out.data());
      } else {
        join_planes(width, planes.data(), count, out.data());
      }
      out = out.subspan(count * width);
    }
    take_remainder(stored, out);
  }

  Decompressor frames;
  TieredCodec tiered;
  std::vector<std::byte> scratch = std::vector<std::byte>(slab_bytes);
};

Decoder::Decoder() : state_(std::make_unique<State>()) {}

Decoder::~Decoder() = default;

void Decoder::decode(Codec codec, Bytes stored, std::span<std::byte> out) {
  if (codec == Codec::tiered) return state_->tiered.decode(stored, out);
  codec == Codec::planes ? state_->decode_planes(stored, out)
                         : state_->frames.decompress(stored, out);
}

} // namespace dscheckpoint::format
