// Reading a binary structure from front to back.
#pragma once

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "interop/region.hpp"

namespace dscheckpoint::interop {

// Going past the end throws ErrorKind::damaged.
class ByteCursor {
public:
  explicit ByteCursor(Region source) : source_(std::move(source)) {}

  bool big_endian = false;

  [[nodiscard]] std::uint64_t position() const { return position_; }
  [[nodiscard]] std::uint64_t left_bytes() const { return source_.size_bytes - position_; }

  void skip(std::uint64_t size_bytes) {
    if (size_bytes > left_bytes()) {
      malformed("it is truncated or damaged: {} bytes are needed at offset {}, and {} are there",
                size_bytes, position_, left_bytes());
    }
    position_ += size_bytes;
  }

  // The view lasts until the next call.
  std::string_view take(std::uint64_t size_bytes) {
    constexpr std::uint64_t window_bytes = 64 << 10;
    const std::uint64_t start = position_;
    skip(size_bytes);
    if (!fits(start - window_start_, size_bytes, window_.size())) {
      window_ = source_.read_text(window_start_ = start, std::max(size_bytes, window_bytes));
    }
    return std::string_view(window_).substr(start - window_start_, size_bytes);
  }

  std::uint64_t number(std::size_t size_bytes) {
    const std::string_view bytes = take(size_bytes);
    std::uint64_t value = 0;
    for (std::size_t i = 0; i < size_bytes; ++i) {
      value = value << 8U | static_cast<unsigned char>(bytes[big_endian ? i : size_bytes - 1 - i]);
    }
    return value;
  }

  // Seven bits to a byte, the lowest first.
  std::uint64_t varint() {
    std::uint64_t value = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
      const std::uint64_t byte = number(1);
      value |= (byte & 0x7FU) << shift;
      if (byte < 0x80) return value;
    }
    malformed("a number at offset {} is too long", position_);
  }

private:
  Region source_;
  std::uint64_t position_ = 0;
  std::uint64_t window_start_ = 0;
  std::string window_;
};

} // namespace dscheckpoint::interop
