#include "format/codec.hpp"

#include "base/failure.hpp"

#include <zstd.h>
#include <zstd_errors.h>

namespace dscheckpoint::format {

struct Encoder::State {
  std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context{ZSTD_createCCtx(), ZSTD_freeCCtx};
};

Encoder::Encoder() : state_(std::make_unique<State>()) {
  if (!state_->context) throw std::bad_alloc();
}

Encoder::~Encoder() = default;

std::optional<Encoded> Encoder::encode(std::span<const std::byte> block, DType /*dtype*/,
                                       std::span<std::byte> out) {
  const std::size_t size = ZSTD_compressCCtx(state_->context.get(), out.data(), out.size(),
                                             block.data(), block.size(), 1);
  if (ZSTD_isError(size) != 0) return std::nullopt;
  return Encoded{Codec::zstd, size};
}

struct Decoder::State {
  std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context{ZSTD_createDCtx(), ZSTD_freeDCtx};
};

Decoder::Decoder() : state_(std::make_unique<State>()) {
  if (!state_->context) throw std::bad_alloc();
}

Decoder::~Decoder() = default;

void Decoder::decode(Codec /*codec*/, std::span<const std::byte> stored, std::span<std::byte> out) {
  const std::size_t size = ZSTD_decompressDCtx(state_->context.get(), out.data(), out.size(),
                                               stored.data(), stored.size());
  if (ZSTD_isError(size) != 0) malformed("the block does not decode: {}", ZSTD_getErrorName(size));
  if (size != out.size()) malformed("the block decodes to {} bytes, not {}", size, out.size());
}

} // namespace dscheckpoint::format
