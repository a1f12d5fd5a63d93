#include "format/codec/zstd_frames.hpp"

#include "base/failure.hpp"

#include <zstd.h>

namespace dscheckpoint::format {

Compressor::Compressor(Kind kind) : context_(ZSTD_createCCtx(), ZSTD_freeCCtx) {
  if (!context_) throw std::bad_alloc();
  const auto set = [&](ZSTD_cParameter parameter, int value) {
    return ZSTD_isError(ZSTD_CCtx_setParameter(context_.get(), parameter, value)) == 0;
  };
  set(ZSTD_c_compressionLevel, 1);
  if (kind == Kind::matches) return;
  // Matches in an exponent plane are chance, and cost both time and space. zstd has no switch
  // for them, but a long step passes over nearly all. Such a step also turns Huffman coding off,
  // so it is taken only if this release lets us force that back on. The frames are standard.
  set(ZSTD_c_hashLog, 6);
  set(ZSTD_c_minMatch, 7);
  constexpr ZSTD_cParameter literal_compression_mode = ZSTD_c_experimentalParam5;
  if (set(literal_compression_mode, 1)) set(ZSTD_c_targetLength, 4096);
}

std::optional<std::size_t> Compressor::compress(std::span<const std::byte> in,
                                                std::span<std::byte> out) {
  const std::size_t size =
      ZSTD_compress2(context_.get(), out.data(), out.size(), in.data(), in.size());
  return ZSTD_isError(size) != 0 ? std::nullopt : std::optional(size);
}

Decompressor::Decompressor() : context_(ZSTD_createDCtx(), ZSTD_freeDCtx) {
  if (!context_) throw std::bad_alloc();
}

void Decompressor::decompress(std::span<const std::byte> frame, std::span<std::byte> out) const {
  const std::size_t size =
      ZSTD_decompressDCtx(context_.get(), out.data(), out.size(), frame.data(), frame.size());
  if (ZSTD_isError(size) != 0) malformed("the block does not decode: {}", ZSTD_getErrorName(size));
  if (size != out.size()) malformed("a frame decodes to {} bytes, not {}", size, out.size());
}

} // namespace dscheckpoint::format
