#include "format/json_cursor.hpp"

#include "base/failure.hpp"
#include "base/text.hpp"

#include <charconv>

#define JSON_NO_IO
#include <nlohmann/json.hpp>

namespace dscheckpoint::json {
namespace {

// Receives nlohmann's parse events, and throws its description of the first syntax error.
struct SyntaxExplainer : nlohmann::detail::json_sax_acceptor<nlohmann::json> {
  static bool parse_error(std::size_t position, const std::string& /*token*/,
                          const std::exception& error) {
    std::string_view detail = error.what();
    if (const std::size_t dash = detail.find(" - "); dash != std::string_view::npos) {
      detail.remove_prefix(dash + 3);
    }
    malformed("invalid JSON near byte {}: {}", position, detail.substr(0, 120));
  }
};

void append_character(std::string& out, char32_t character) {
  const auto put = [&](char32_t byte) { out += static_cast<char>(byte); };
  if (character < 0x80) return put(character);
  unsigned trailing = character < 0x800 ? 1 : (character < 0x10000 ? 2 : 3);
  put(((0xFF80U >> trailing) & 0xFFU) | (character >> (6 * trailing)));
  while (trailing-- > 0) put(0x80U | ((character >> (6 * trailing)) & 0x3FU));
}

} // namespace

void Cursor::refuse_syntax() const {
  SyntaxExplainer explainer;
  nlohmann::json::sax_parse(source_.data(), end_, &explainer);
  malformed("invalid JSON");
}

char Cursor::skip_space() {
  while (current() == ' ' || current() == '\n' || current() == '\r' || current() == '\t') ++at_;
  ++irregular_count;
  return current();
}

void Cursor::skip_digits() {
  const char* next = at_;
  while (next != end_ && is_digit(*next)) ++next;
  if (next == at_) refuse_syntax();
  at_ = next;
}

char32_t Cursor::code_unit() {
  std::uint16_t unit = 0;
  if (end_ - at_ < 4 || std::from_chars(at_, at_ + 4, unit, 16).ptr != at_ + 4) refuse_syntax();
  at_ += 4;
  return unit;
}

// Reads what follows a backslash.
void Cursor::read_escape() {
  constexpr std::string_view letters = "\"\\/bfnrt";
  constexpr std::string_view meanings = "\"\\/\b\f\n\r\t";
  if (current() != 'u') {
    const std::size_t index = letters.find(current());
    if (index == std::string_view::npos) refuse_syntax();
    ++at_;
    unescaped_ += meanings[index];
    return;
  }
  ++at_;
  char32_t character = code_unit();
  if (character >= 0xD800 && character <= 0xDFFF) {
    word("\\u");
    const char32_t low = code_unit();
    if (character > 0xDBFF || low < 0xDC00 || low > 0xDFFF) refuse_syntax();
    character = 0x10000 + ((character - 0xD800) << 10U) + (low - 0xDC00);
  }
  append_character(unescaped_, character);
}

std::string_view Cursor::finish_string(const char* start) {
  ++irregular_count;
  unescaped_.assign(start, at_);
  while (current() != '"') {
    const auto byte = static_cast<unsigned char>(current());
    if (byte < ' ') refuse_syntax();
    if (byte == '\\') {
      ++at_;
      read_escape();
    } else if (byte < 0x80) {
      unescaped_ += *at_++;
    } else {
      char32_t character = 0;
      const std::size_t length = decode_utf8(source_.substr(offset()), character);
      if (length == 0) refuse_syntax();
      unescaped_.append(at_, length);
      at_ += length;
    }
  }
  ++at_;
  return unescaped_;
}

Number Cursor::finish_number(const char* start) {
  const char* integer_end = at_;
  if (current() == '.') {
    ++at_;
    skip_digits();
  }
  bool may_overflow = integer_end - start > 200;
  if (current() == 'e' || current() == 'E') {
    ++at_;
    const bool is_small = current() == '-';
    if (is_small || current() == '+') ++at_;
    const char* exponent = at_;
    skip_digits();
    may_overflow = may_overflow || (!is_small && at_ - exponent > 2);
  }
  Number number{{start, static_cast<std::size_t>(at_ - start)}, at_ == integer_end, std::nullopt};
  // A number that is too large for a double is refused.
  if (may_overflow && !nlohmann::json::accept(start, at_)) refuse_syntax();
  std::uint64_t magnitude = 0;
  if (number.is_integer &&
      std::from_chars(start + (*start == '-' ? 1 : 0), at_, magnitude).ec == std::errc()) {
    number.magnitude = magnitude;
  }
  return number;
}

} // namespace dscheckpoint::json
