#include "interop/torch/pickle_write.hpp"

#include "base/failure.hpp"

#include <algorithm>
#include <bit>

namespace dscheckpoint::pickle {

Writer& Writer::put_number(std::uint64_t value, unsigned size_bytes) {
  for (unsigned i = 0; i < size_bytes; ++i) out_ += static_cast<char>(value >> (8 * i));
  return *this;
}

Writer& Writer::integer(std::int64_t value) {
  const auto bits = static_cast<std::uint64_t>(value);
  if (bits <= UINT8_MAX) return put("K").put_number(bits, 1);
  if (value >= INT32_MIN && value <= INT32_MAX) return put("J").put_number(bits, 4);
  return put("\x8a\x08").put_number(bits, 8);
}

Writer& Writer::whole(std::uint64_t value) {
  return value > INT64_MAX ? long_integer(text("{:#x}", value))
                           : integer(static_cast<std::int64_t>(value));
}

Writer& Writer::long_integer(std::string_view hex) {
  const bool is_negative = hex.starts_with('-');
  hex.remove_prefix(std::min(hex.size(), hex.find('x') + 1));
  // The leading zeros leave room for the sign.
  std::string bytes = from_hex_text(text("{}{}", hex.size() % 2 == 0 ? "00" : "000", hex));
  std::ranges::reverse(bytes);
  for (bool carry = true; char& byte : is_negative ? std::span(bytes) : std::span<char>()) {
    byte = static_cast<char>(~static_cast<unsigned char>(byte) + (carry ? 1 : 0));
    carry = carry && byte == 0;
  }
  const bool is_short = bytes.size() <= UINT8_MAX;
  return put(is_short ? "\x8a" : "\x8b").put_number(bytes.size(), is_short ? 1 : 4).put(bytes);
}

Writer& Writer::real(double value) {
  put("G");
  for (unsigned byte = 8; byte-- > 0;)
    put_number(std::bit_cast<std::uint64_t>(value) >> (8 * byte), 1);
  return *this;
}

Writer& Writer::string(std::string_view utf8) {
  return put("X").put_number(utf8.size(), 4).put(utf8);
}

// Protocol 2 has no bytes, so Python pickles them as Latin-1 text.
Writer& Writer::bytes(std::string_view value) {
  const auto high_count =
      std::ranges::count_if(value, [](unsigned char byte) { return byte >= 0x80; });
  begin_call("_codecs.encode")
      .put("X")
      .put_number(value.size() + static_cast<std::size_t>(high_count), 4);
  for (const unsigned char byte : value) {
    if (byte >= 0x80) out_ += static_cast<char>(0xC0 | byte >> 6);
    out_ += static_cast<char>(byte >= 0x80 ? byte & 0xBF : byte);
  }
  return string("latin1").end_call();
}

Writer& Writer::wholes(std::span<const std::uint64_t> values) {
  mark();
  for (const std::uint64_t value : values) whole(value);
  return tuple();
}

Writer& Writer::global(std::string_view module, std::string_view name) {
  return put("c").put(module).put("\n").put(name).put("\n");
}

// A full name does not say where its module ends, but the names of classes start with capitals.
Writer& Writer::global(std::string_view full_name) {
  const std::size_t dot = full_name.rfind('.');
  if (dot == full_name.npos || full_name.find_first_of("\n<> ") != full_name.npos) {
    refuse("the class {} has no name under which it could be imported", quote(full_name));
  }
  const std::string_view owner = full_name.substr(0, dot);
  const std::size_t last = owner.rfind('.') + 1;
  if (last == 0 || last == owner.size() || owner[last] < 'A' || owner[last] > 'Z') {
    return global(owner, full_name.substr(dot + 1));
  }
  return begin_call("builtins.getattr").global(owner).string(full_name.substr(dot + 1)).end_call();
}

std::uint32_t Writer::remember() {
  put("r").put_number(memo_count_, 4);
  return memo_count_++;
}

} // namespace dscheckpoint::pickle
