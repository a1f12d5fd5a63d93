#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"
#include "interop/torch/pickle.hpp"

#include <bit>

namespace dscheckpoint::pickle {
namespace {

[[noreturn]] void fail_kind(std::string_view expected) {
  malformed("there is another value where {} belongs", expected);
}

// Protocol 2 has no bytes, and spells them as text with a character for each.
std::string latin1_bytes(std::string_view utf8) {
  std::string out;
  out.reserve(utf8.size());
  for (std::size_t i = 0; i < utf8.size(); ++i) {
    const auto lead = static_cast<unsigned char>(utf8[i]);
    if (lead < 0x80) {
      out += utf8[i];
    } else if ((lead & 0xFE) == 0xC2 && i + 1 < utf8.size() && (utf8[i + 1] & 0xC0) == 0x80) {
      out += static_cast<char>(lead << 6 | (utf8[++i] & 0x3F));
    } else {
      fail_kind("Latin-1 text");
    }
  }
  return out;
}

// Surrogates, which are the only invalid UTF-8 that Python writes, become escapes.
std::string escaped(std::string_view rest) {
  std::string out;
  while (!rest.empty()) {
    char32_t character = 0;
    std::size_t length = decode_utf8(rest, character);
    if (length > 0) {
      out += rest.substr(0, length);
    } else if (rest.size() >= 3 && rest[0] == '\xED') {
      out += text("\\ud{:03x}", (rest[1] & 0x3F) << 6 | (rest[2] & 0x3F));
      length = 3;
    } else {
      out += printable(rest.substr(0, length = 1));
    }
    rest.remove_prefix(length);
  }
  return out;
}

void append_key(std::string& out, const Value& key, unsigned depth) {
  constexpr unsigned deepest = 8;
  constexpr std::size_t longest_bytes = 1024; // tuples can share items, and so double at each level
  if (key.kind == Kind::tuple && depth < deepest) {
    out += '(';
    for (std::size_t i = 0; i < key.items.size() && out.size() < longest_bytes; ++i) {
      if (i > 0) out += ", ";
      append_key(out, *key.items[i], depth + 1);
    }
    out += key.items.size() == 1 ? ",)" : ")";
    return;
  }
  switch (key.kind) {
  case Kind::none: out += "None"; break;
  case Kind::boolean: out += key.number != 0 ? "True" : "False"; break;
  case Kind::integer: out += std::to_string(key.number); break;
  case Kind::real: out += float_text(key); break;
  case Kind::string: out += depth == 0 ? escaped(key.bytes) : "'" + escaped(key.bytes) + "'"; break;
  case Kind::global: out += escaped(key.bytes); break;
  default: out += "key";
  }
}

} // namespace

bool Value::flag() const {
  if (kind != Kind::boolean && kind != Kind::integer) fail_kind("a boolean");
  return number != 0;
}

std::uint64_t Value::whole() const {
  if (kind != Kind::integer || number < 0) fail_kind("a size");
  return static_cast<std::uint64_t>(number);
}

Shape Value::wholes() const {
  const Value& lengths = callee() == "torch.Size" ? argument(0) : *this;
  check_limit("the number of dimensions", lengths.sequence().size(), limits::max_rank);
  Shape out;
  for (const Value* item : lengths.items) out.push_back(item->whole());
  return out;
}

std::string_view Value::string() const {
  if (kind != Kind::string) fail_kind("a string");
  return bytes;
}

const std::vector<Value*>& Value::sequence() const {
  if (!is_sequence()) fail_kind("a tuple or list");
  return items;
}

const Value& Value::at(std::size_t index) const {
  if (index >= sequence().size()) fail_kind("a longer tuple");
  return *items[index];
}

const Value* Value::find(std::string_view key) const {
  if (kind != Kind::dict) fail_kind("a dictionary");
  for (std::size_t end = items.size(); end > 0; end -= 2) {
    if (items[end - 2]->kind == Kind::string && items[end - 2]->bytes == key) return items[end - 1];
  }
  return nullptr;
}

const Value* Value::find_member(std::string_view name) const {
  const Value& own = part(state);
  if (own.kind == Kind::dict) return own.find(name);
  for (const Value* item : own.items) {
    const Value* found = item != nullptr && item->kind == Kind::dict ? item->find(name) : nullptr;
    if (found != nullptr) return found;
  }
  return nullptr;
}

const Value& Value::member(std::string_view name) const {
  const Value* found = find_member(name);
  if (found == nullptr) malformed("a {} lacks its {}", printable(callee()), name);
  return *found;
}

std::string_view Value::callee() const {
  return kind == Kind::object && items[callable]->kind == Kind::global ? items[callable]->bytes
                                                                       : std::string_view();
}

const Value& Value::part(Part which) const {
  static const Value absent;
  if (kind != Kind::object) fail_kind("an object");
  return items[which] != nullptr ? *items[which] : absent;
}

bool Value::is_binary() const {
  return kind == Kind::bytes || callee() == "_codecs.encode" || callee() == "builtins.bytes";
}

std::string Value::binary() const {
  // Python 2 has only its str for them.
  if (kind == Kind::bytes || kind == Kind::bytearray || kind == Kind::string) {
    return std::string(bytes);
  }
  if (!is_binary() && callee() != "builtins.bytearray") fail_kind("bytes");
  if (part(arguments).sequence().empty()) return {};
  if (part(arguments).items.size() == 1) {
    const Value& inner = argument(0);
    if (callee() != "builtins.bytearray" || !inner.is_binary()) fail_kind("bytes");
    return inner.binary();
  }
  const std::string_view encoding = argument(1).string();
  if (encoding != "latin1" && encoding != "latin-1") fail_kind("Latin-1 text");
  return latin1_bytes(argument(0).string());
}

Value* Graph::add(Value value) {
  check_limit("the count of pickled values", values_.size() + 1, max_values);
  return &values_.emplace_back(std::move(value));
}

std::string key_text(const Value& key) {
  std::string out;
  append_key(out, key, 0);
  return out;
}

std::string float_text(const Value& real) {
  const std::string digits = text("{}", std::bit_cast<double>(real.number));
  return digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits;
}

} // namespace dscheckpoint::pickle
