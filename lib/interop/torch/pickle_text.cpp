#include "interop/torch/pickle_text.hpp"

#include "base/failure.hpp"

#include <algorithm>
#include <charconv>

namespace dscheckpoint::pickle {
namespace {

constexpr std::size_t max_decimal_digits = 4300; // Python's own limit

// The little-endian two's complement of a number that has these decimal digits.
std::string twos_complement(std::string_view digits, bool negative) {
  std::string bytes(digits.size() / 2 + 2, '\0');
  const auto multiply_and_add = [&](unsigned factor, unsigned carry) {
    for (char& byte : bytes) {
      carry += factor * static_cast<unsigned char>(byte);
      byte = static_cast<char>(carry & 0xFF);
      carry >>= 8;
    }
  };
  for (const char digit : digits) multiply_and_add(10, static_cast<unsigned>(digit - '0'));
  if (negative) {
    for (char& byte : bytes) byte = static_cast<char>(~byte);
    multiply_and_add(1, 1);
  }
  const char sign = negative ? '\xFF' : '\0';
  while (bytes.size() > 1 && bytes.back() == sign &&
         ((bytes[bytes.size() - 2] & 0x80) != 0) == negative) {
    bytes.pop_back();
  }
  return bytes;
}

// Removes the `count` hexadecimal digits of an escape from `rest`, and returns their value.
std::uint32_t take_hex_digits(std::string_view& rest, std::size_t count) {
  std::uint32_t value = 0;
  if (rest.size() < count ||
      std::from_chars(rest.data(), rest.data() + count, value, 16).ptr != rest.data() + count ||
      value > 0x10FFFF) {
    malformed("a pickled string has an invalid escape");
  }
  rest.remove_prefix(count);
  return value;
}

char take_letter(std::string_view& rest) {
  if (rest.empty()) malformed("a pickled string ends inside an escape");
  const char letter = rest.front();
  rest.remove_prefix(1);
  return letter;
}

Value parse_id_item(std::string_view item, Graph& graph) {
  constexpr std::string_view class_opening = "<class '";
  if (item == "None") return {};
  if (item.starts_with(class_opening) && item.ends_with("'>")) {
    item.remove_suffix(2);
    return {Kind::global, 0, item.substr(std::min(class_opening.size(), item.size()))};
  }
  if (item.starts_with('\'')) return {Kind::string, 0, graph.keep(unescape_quoted(item))};
  return parse_decimal(item, graph);
}

} // namespace

Value parse_decimal(std::string_view line, Graph& graph) {
  if (line == "00" || line == "01") return {Kind::boolean, line == "01" ? 1 : 0};
  if (line.ends_with('L')) line.remove_suffix(1);
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(line.data(), line.data() + line.size(), value);
  if (error == std::errc::invalid_argument || end != line.data() + line.size()) {
    malformed("the pickle has {} where an integer belongs", quote(line));
  }
  if (error == std::errc{}) return {Kind::integer, value};
  const bool negative = line.starts_with('-');
  const std::string_view digits = line.substr(negative ? 1 : 0);
  check_limit("the count of digits in a pickled integer", digits.size(), max_decimal_digits);
  return {Kind::long_integer, 0, graph.keep(twos_complement(digits, negative))};
}

std::string unescape_unicode(std::string_view line) {
  std::string out;
  while (!line.empty()) {
    const char letter = take_letter(line);
    if (letter == '\\' && (line.starts_with('u') || line.starts_with('U'))) {
      const std::size_t count = take_letter(line) == 'u' ? 4 : 8;
      append_utf8(out, take_hex_digits(line, count));
      continue;
    }
    append_utf8(out, static_cast<unsigned char>(letter));
    // After a backslash, a second one starts no escape.
    if (letter == '\\' && line.starts_with('\\')) out += take_letter(line);
  }
  return out;
}

std::string unescape_quoted(std::string_view line) {
  if (line.size() < 2 || line.front() != line.back() ||
      (line.front() != '\'' && line.front() != '"')) {
    malformed("a pickled string lacks its quotes");
  }
  line = line.substr(1, line.size() - 2);
  constexpr std::string_view escapes = "\\'\"nrt";
  constexpr std::string_view meanings = "\\'\"\n\r\t";
  std::string out;
  while (!line.empty()) {
    if (const char letter = take_letter(line); letter != '\\') {
      out += letter;
    } else if (const char escape = take_letter(line); escape == 'x') {
      out += static_cast<char>(take_hex_digits(line, 2));
    } else if (const std::size_t place = escapes.find(escape); place != std::string_view::npos) {
      out += meanings[place];
    } else {
      malformed("a pickled string has an invalid escape");
    }
  }
  return out;
}

Value* parse_persistent_id(std::string_view line, Graph& graph) {
  if (!line.starts_with("('storage', ") || !line.ends_with(')')) {
    return graph.add({Kind::string, 0, line});
  }
  Value id{Kind::tuple};
  for (std::string_view rest = line.substr(1, line.size() - 2); !rest.empty();) {
    const std::size_t end = std::min(rest.find(", "), rest.size());
    id.items.push_back(graph.add(parse_id_item(rest.substr(0, end), graph)));
    rest.remove_prefix(std::min(end + 2, rest.size()));
  }
  return graph.add(std::move(id));
}

void append_utf8(std::string& out, std::uint32_t character) {
  if (character < 0x80) {
    out += static_cast<char>(character);
    return;
  }
  const unsigned more = character < 0x800 ? 1 : character < 0x10000 ? 2 : 3;
  out += static_cast<char>((0xFF80U >> more) | character >> (6 * more));
  for (unsigned i = more; i > 0; --i) {
    out += static_cast<char>(0x80 | (character >> (6 * (i - 1)) & 0x3F));
  }
}

} // namespace dscheckpoint::pickle
