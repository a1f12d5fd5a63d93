#include "format/state/plain_values.hpp"

#include "base/text.hpp"
#include "format/checksum.hpp"
#include "format/state/node.hpp"

#include <algorithm>
#include <bit>
#include <charconv>

namespace dscheckpoint::state {
namespace {

using json::Type;

std::uint64_t hex_number(std::string_view digits) {
  std::uint64_t value = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), value, 16);
  return value;
}

std::string numpy_text(std::string_view digits, const json::Value& dtype) {
  std::uint64_t bits = 0;
  for (std::size_t at = 0; at + 2 <= std::min<std::size_t>(digits.size(), 16); at += 2)
    bits |= hex_number(digits.substr(at, 2)) << (4 * at);
  const std::string_view type = dtype.type() == Type::string ? dtype.string() : "record";
  if (type == "<f8") return text("{}", std::bit_cast<double>(bits));
  if (type == "<f4") return text("{}", std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
  if (type == "<i8") return text("{}", static_cast<std::int64_t>(bits));
  if (type == "<i4") return text("{}", static_cast<std::int32_t>(bits));
  return text("<{} {}>", type, digits);
}

std::optional<std::string> scalar_text(const json::Value& node, bool is_tree) {
  switch (node.type()) {
  case Type::null: return "None";
  case Type::boolean: return node.boolean() ? "True" : "False";
  case Type::whole: return std::to_string(node.whole());
  case Type::number: { // Python and C++ spell some alike numbers differently
    const std::string_view digits = node.number();
    double value = 0;
    const bool is_real =
        digits.find_first_of(".eE") != digits.npos && parse_real(digits, value).ec == std::errc();
    return is_real ? text("{}", value) : std::string(digits);
  }
  case Type::string: return text("'{}'", node.string());
  case Type::array: return std::nullopt;
  case Type::object: break;
  }
  const std::vector<json::Member> members = node.members();
  if (members.empty()) return "{}";
  const auto& [tag, content] = members.front();
  if (!is_tree || content.type() != Type::string) return std::nullopt;
  if (tag == "int") return std::string(content.string());
  if (tag == "float") return text("{}", std::bit_cast<double>(hex_number(content.string())));
  if (tag == "numpy_scalar") return numpy_text(content.string(), node.at("dtype"));
  const bool is_opaque = tag == "str" || tag == "bytes" || tag == "numpy_dtype";
  return is_opaque ? std::optional(text("<{} {}>", tag, content.string())) : std::nullopt;
}

class ValueList {
public:
  explicit ValueList(bool is_tree) : is_tree_(is_tree) {}

  void add(const json::Value& node, const std::string& name) {
    if (std::optional<std::string> whole = text_of(node)) {
      values.push_back({name.empty() ? "value" : name, std::move(*whole)});
    } else if (node.type() == Type::array) {
      for (std::size_t index = 0; const json::Value& item : node.elements())
        add(item, child(name, std::to_string(index++)));
    } else if (!is_tree_) {
      add_members(node, name, "");
    } else {
      add_tagged(node, name);
    }
  }

  std::vector<PlainValue> values;

private:
  // Shortens a long name, which a million values below it would otherwise repeat.
  static std::string child(const std::string& parent, std::string_view key) {
    constexpr std::size_t longest_bytes = 256;
    std::string name = child_name(parent, key);
    if (name.size() <= longest_bytes) return name;
    return text("{}...{}", printable(name.substr(0, longest_bytes / 4)),
                format::to_hex(format::checksum(bytes_of(name))));
  }

  // Returns the text of a scalar or of a list of scalars, and nothing for any other node.
  [[nodiscard]] std::optional<std::string> text_of(const json::Value& node) const {
    if (node.type() != Type::array) return scalar_text(node, is_tree_);
    std::string list;
    for (const json::Value& item : node.elements()) {
      const std::optional<std::string> own = scalar_text(item, is_tree_);
      if (!own) return std::nullopt;
      list += (list.empty() ? "" : ", ") + *own;
    }
    return text("[{}]", list);
  }

  void add_members(const json::Value& object, const std::string& name, std::string_view prefix) {
    for (const json::Member& member : object.members())
      add(member.value, child(name, text("{}{}", prefix, member.key)));
  }

  void add_tagged(const json::Value& node, const std::string& name) {
    const auto [tag, content] = node.members().front();
    if (is_tensor_tag(tag)) return;
    if (tag == "per_rank") return add_members(content.at(union_key), name, "rank");
    if (tag == "object" && node.at("class").string() == opaque_class) {
      const std::vector<json::Value> parts = content.at("tuple").elements();
      if (!parts.empty())
        values.push_back(
            {name.empty() ? "value" : name, text("<opaque {}>", parts.front().string())});
      return;
    }
    if (!is_mapping_tag(tag)) return add(content, name);
    for (const auto& [string_key, key, value] : entries_in(content)) {
      add(value, child(name, key ? key_text(*key) : std::string(string_key.value_or(""))));
    }
  }

  bool is_tree_;
};

} // namespace

std::string key_text(const json::Value& key) {
  return scalar_text(key, true).value_or(json::Writer().copy(key).take());
}

std::vector<PlainValue> plain_values(const std::string& state) {
  if (state.empty()) return {};
  const json::Document document(state);
  const std::optional<json::Value> tree = tree_of(document);
  ValueList list(tree.has_value());
  list.add(tree.value_or(document.root()), "");
  return std::move(list.values);
}

} // namespace dscheckpoint::state
