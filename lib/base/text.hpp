// Text helpers that every layer uses. All strings in the library are UTF-8.
#pragma once

#include <fmt/core.h>

#include <charconv>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace dscheckpoint {

// Out of line, so that fmt's formatter is compiled once and not in every file.
std::string format_text(fmt::string_view pattern, fmt::format_args arguments);

template <class... Arguments>
std::string text(fmt::format_string<const Arguments&...> pattern, const Arguments&... arguments) {
  return format_text(pattern, fmt::make_format_args(arguments...));
}

// Decodes the first character of `rest` and returns its length, or 0 if it is not valid UTF-8.
std::size_t decode_utf8(std::string_view rest, char32_t& character);
bool is_utf8(std::string_view value);

// A view of `content` without the UTF-8 byte order mark that a Windows editor may put first.
inline std::string_view without_byte_order_mark(std::string_view content) {
  return content.substr(content.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

// Whether a terminal would act on the character, or reorder the line for it, instead of showing it.
bool is_control(char32_t character);
// `value` with control characters and invalid bytes written as escapes.
std::string printable(std::string_view value);
// `whole` in single quotes, without secrets, and shortened if it would swamp a message.
std::string quote(std::string_view whole);

// std::from_chars, which Apple's library lacks for a double.
std::from_chars_result parse_real(std::string_view digits, double& value);

std::string to_utf8(const std::filesystem::path& path);
std::filesystem::path from_utf8(std::string_view value);

std::string hex_text(std::string_view bytes);
std::string base64(std::string_view bytes);
// Their inverses. Both throw ErrorKind::damaged for any other text.
std::string from_hex_text(std::string_view digits);
std::string from_base64(std::string_view letters);

std::string human_size(std::uint64_t bytes);                       // "1.50 GiB"
std::string counted(std::uint64_t count, std::string_view noun);   // "1 shard", "2 shards"
std::string shape_text(std::span<const std::uint64_t> dimensions); // "[2, 3]"

inline std::span<const std::byte> bytes_of(std::string_view value) {
  return std::as_bytes(std::span(value));
}

} // namespace dscheckpoint
