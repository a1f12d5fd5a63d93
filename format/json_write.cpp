#include "base/text.hpp"
#include "format/json.hpp"

#include <array>
#include <charconv>
#include <cmath>

namespace dscheckpoint::json {
namespace {

bool is_plain(char letter) {
  return letter >= ' ' && letter <= '~' && letter != '"' && letter != '\\';
}

void append_string(std::string& out, std::string_view rest) {
  out += '"';
  while (true) {
    std::size_t plain = 0;
    while (plain < rest.size() && is_plain(rest[plain])) ++plain;
    out += rest.substr(0, plain);
    rest.remove_prefix(plain);
    if (rest.empty()) break;
    char32_t character = 0;
    const std::size_t length = decode_utf8(rest, character);
    if (length == 0) {
      out += "\\ufffd";
    } else if (is_control(character)) {
      out += text("\\u{:04x}", static_cast<std::uint32_t>(character));
    } else {
      if (length == 1) out += '\\';
      out += rest.substr(0, length);
    }
    rest.remove_prefix(length == 0 ? 1 : length);
  }
  out += '"';
}

} // namespace

void Writer::separate() {
  ++value_count_;
  if (needs_comma_) out_ += ',';
  needs_comma_ = false;
}

Writer& Writer::raw(std::string_view valid_json) {
  separate();
  out_ += valid_json;
  needs_comma_ = true;
  return *this;
}

Writer& Writer::begin_object() {
  separate();
  out_ += '{';
  return *this;
}

Writer& Writer::end_object() {
  needs_comma_ = false;
  return raw("}");
}

Writer& Writer::begin_array() {
  separate();
  out_ += '[';
  return *this;
}

Writer& Writer::end_array() {
  needs_comma_ = false;
  return raw("]");
}

Writer& Writer::key(std::string_view name) {
  separate();
  append_string(out_, name);
  out_ += ':';
  return *this;
}

Writer& Writer::string(std::string_view value) {
  separate();
  append_string(out_, value);
  needs_comma_ = true;
  return *this;
}

Writer& Writer::whole(std::uint64_t value) {
  std::array<char, 20> digits{};
  const char* end = std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr;
  return raw({digits.data(), static_cast<std::size_t>(end - digits.data())});
}

Writer& Writer::wholes(std::span<const std::uint64_t> values) {
  begin_array();
  for (const std::uint64_t value : values) whole(value);
  return end_array();
}

Writer& Writer::strings(std::span<const std::string> values) {
  begin_array();
  for (const std::string& value : values) string(value);
  return end_array();
}

Writer& Writer::real(double value) {
  return std::isfinite(value) ? raw(text("{}", value)) : null();
}

Writer& Writer::boolean(bool value) { return raw(value ? "true" : "false"); }

Writer& Writer::null() { return raw("null"); }

Writer& Writer::new_line() {
  separate();
  out_ += '\n';
  return *this;
}

Writer& Writer::copy(const Value& value) {
  switch (value.type()) {
  case Type::null: return null();
  case Type::boolean: return boolean(value.boolean());
  case Type::whole: return whole(value.whole());
  case Type::number: return raw(value.number());
  case Type::string: return string(value.string());
  case Type::array:
    begin_array();
    for (const Value& element : value.elements()) copy(element);
    return end_array();
  case Type::object:
    begin_object();
    for (const Member& member : value.members()) key(member.key).copy(member.value);
    return end_object();
  }
  return *this;
}

} // namespace dscheckpoint::json
