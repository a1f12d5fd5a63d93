// zstd, one frame at a time. Each object belongs to one thread.
#pragma once

#include <memory>
#include <optional>
#include <span>

struct ZSTD_CCtx_s;
struct ZSTD_DCtx_s;

namespace dscheckpoint::format {

class Compressor {
public:
  enum class Kind { matches, entropy_only };

  explicit Compressor(Kind kind);

  // None if the frame does not fit in `out`.
  std::optional<std::size_t> compress(std::span<const std::byte> in, std::span<std::byte> out);

private:
  std::unique_ptr<ZSTD_CCtx_s, std::size_t (*)(ZSTD_CCtx_s*)> context_;
};

class Decompressor {
public:
  Decompressor();

  // Throws ErrorKind::damaged unless the frame decodes to exactly `out.size()` bytes.
  void decompress(std::span<const std::byte> frame, std::span<std::byte> out) const;

private:
  std::unique_ptr<ZSTD_DCtx_s, std::size_t (*)(ZSTD_DCtx_s*)> context_;
};

} // namespace dscheckpoint::format
