#include "base/text.hpp"

#include "base/failure.hpp"
#include "base/secrets.hpp"

#include <fmt/format.h>

#include <array>

#ifdef __APPLE__
#include <cstdlib>
#include <xlocale.h>
#endif

namespace dscheckpoint {

std::from_chars_result parse_real(std::string_view digits, double& value) {
#ifdef __APPLE__
  // strtod() would also take spaces, a plus sign and hexadecimal digits.
  const std::string own(
      digits.substr(0, digits.starts_with('+') ? 0 : digits.find_first_of("xX \t\n\v\f\r")));
  char* end = nullptr;
  const double found = ::strtod_l(own.c_str(), &end, nullptr); // in the C locale
  if (end == own.c_str()) return {digits.data(), std::errc::invalid_argument};
  value = found;
  return {digits.data() + (end - own.c_str()), {}};
#else
  return std::from_chars(digits.data(), digits.data() + digits.size(), value);
#endif
}

std::string format_text(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::size_t decode_utf8(std::string_view rest, char32_t& character) {
  const auto lead = static_cast<unsigned char>(rest.front());
  character = lead;
  if (lead < 0x80) return 1;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  const std::size_t length = lead < 0xE0 ? 2 : (lead < 0xF0 ? 3 : 4);
  if (rest.size() < length) return 0;
  character = lead & (0x7FU >> length);
  for (std::size_t i = 1; i < length; ++i) {
    const auto next = static_cast<unsigned char>(rest[i]);
    if ((next & 0xC0U) != 0x80) return 0;
    character = (character << 6U) | (next & 0x3FU);
  }
  constexpr std::array<char32_t, 5> smallest{0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = character >= 0xD800 && character <= 0xDFFF;
  return character < smallest[length] || character > 0x10FFFF || surrogate ? 0 : length;
}

bool is_utf8(std::string_view value) {
  while (!value.empty()) {
    char32_t character = 0;
    const std::size_t length = decode_utf8(value, character);
    if (length == 0) return false;
    value.remove_prefix(length);
  }
  return true;
}

bool is_control(char32_t character) {
  return character < 0x20 || (character >= 0x7F && character <= 0x9F) ||
         (character >= 0x2028 && character <= 0x202E) ||
         (character >= 0x2066 && character <= 0x2069);
}

std::string printable(std::string_view value) {
  std::string out;
  while (!value.empty()) {
    char32_t character = 0;
    const std::size_t length = decode_utf8(value, character);
    if (length == 0 || (length == 1 && is_control(character))) {
      out += text("\\x{:02x}", static_cast<unsigned char>(value.front()));
    } else if (is_control(character)) {
      out += text("\\u{:04x}", static_cast<std::uint32_t>(character));
    } else {
      out += value.substr(0, length);
    }
    value.remove_prefix(length == 0 ? 1 : length);
  }
  return out;
}

std::string quote(std::string_view whole) {
  const std::string value = hide_secrets(whole); // first, as a cut could leave half of a secret
  constexpr std::size_t longest = 200;
  return text("'{}{}'", printable(value.substr(0, longest)), value.size() > longest ? "..." : "");
}

std::string to_utf8(const std::filesystem::path& path) {
  const std::u8string value = path.u8string();
  return {value.begin(), value.end()};
}

std::filesystem::path from_utf8(std::string_view value) {
  return std::u8string(value.begin(), value.end());
}

namespace {

constexpr std::string_view hex_digits = "0123456789abcdef";
constexpr std::string_view base64_digits =
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

// Each letter stands for `width` bits: its position in `digits`.
std::string from_digits(std::string_view letters, std::string_view digits, unsigned width) {
  std::string out;
  std::size_t bits = 0;
  unsigned count = 0;
  for (const char letter : letters) {
    const std::size_t value = digits.find(letter);
    if (value == digits.npos) malformed("{} is not an encoding of bytes", quote(letters));
    bits = bits << width | value;
    count += width;
    if (count >= 8) out += static_cast<char>(bits >> (count -= 8));
  }
  return out;
}

} // namespace

std::string hex_text(std::string_view bytes) {
  std::string out;
  for (const char byte : bytes) out += {hex_digits[byte >> 4 & 15], hex_digits[byte & 15]};
  return out;
}

std::string from_hex_text(std::string_view digits) { return from_digits(digits, hex_digits, 4); }

std::string base64(std::string_view bytes) {
  std::string out;
  for (std::size_t start = 0; start < bytes.size(); start += 3) {
    const std::string_view group = bytes.substr(start, 3);
    std::uint32_t bits = 0;
    for (std::size_t index = 0; index < 3; ++index) {
      bits = bits << 8U | (index < group.size() ? static_cast<unsigned char>(group[index]) : 0U);
    }
    for (std::size_t index = 0; index < 4; ++index) {
      out += index <= group.size() ? base64_digits[(bits >> (18 - 6 * index)) % 64] : '=';
    }
  }
  return out;
}

std::string from_base64(std::string_view letters) {
  return from_digits(letters.substr(0, letters.find('=')), base64_digits, 6);
}

std::string human_size(std::uint64_t bytes) {
  if (bytes < 1024) return text("{} B", bytes);
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  return text("{:.{}f} {}", value, value < 10 ? 2 : 1, units[unit]);
}

std::string counted(std::uint64_t count, std::string_view noun) {
  return text("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string shape_text(std::span<const std::uint64_t> dimensions) {
  std::string out;
  for (const std::uint64_t dimension : dimensions) {
    out += (out.empty() ? "" : ", ") + std::to_string(dimension);
  }
  return "[" + out + "]";
}

} // namespace dscheckpoint
