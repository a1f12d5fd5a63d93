#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/json.hpp"

#define JSON_NO_IO
#include <nlohmann/json.hpp>

namespace dscheckpoint::json {
namespace {

const Node* next_sibling(const Node* node) {
  return node + 1 + (node->type == Type::array || node->type == Type::object ? node->value : 0);
}

// Receives nlohmann's parse events.
class TreeBuilder {
public:
  TreeBuilder(std::vector<Node>& nodes, std::string& texts, std::size_t max_nesting)
      : nodes_(nodes), texts_(texts), max_nesting_(max_nesting) {}

  bool null() { return add({Type::null, 0, 0}); }
  bool boolean(bool value) { return add({Type::boolean, 0, value ? 1U : 0U}); }
  bool number_unsigned(std::uint64_t value) { return add({Type::whole, 0, value}); }
  bool number_integer(std::int64_t value) {
    return add(text_node(Type::number, value == 0 ? "-0" : std::to_string(value)));
  }
  bool number_float(double /*value*/, std::string spelling) {
    // The lexer writes the decimal point as the process's locale does.
    for (char& letter : spelling) {
      if (std::string_view("0123456789+-eE").find(letter) == std::string_view::npos) letter = '.';
    }
    return add(text_node(Type::number, spelling));
  }
  bool string(const std::string& value) { return add(text_node(Type::string, value)); }
  static bool binary(const nlohmann::json::binary_t& /*value*/) { return false; }
  bool key(const std::string& value) {
    nodes_.push_back(text_node(Type::string, value));
    return true;
  }
  bool start_object(std::size_t /*size*/) { return open(Type::object); }
  bool start_array(std::size_t /*size*/) { return open(Type::array); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  static bool parse_error(std::size_t position, const std::string& /*token*/,
                          const std::exception& error) {
    std::string_view detail = error.what();
    if (const std::size_t dash = detail.find(" - "); dash != std::string_view::npos) {
      detail.remove_prefix(dash + 3);
    }
    malformed("invalid JSON near byte {}: {}", position, detail.substr(0, 120));
  }

private:
  Node text_node(Type type, std::string_view value) {
    const Node node{type, static_cast<std::uint32_t>(value.size()), texts_.size()};
    texts_ += value;
    return node;
  }

  bool add(const Node& node) {
    check_limit("the number of JSON values", nodes_.size(), limits::max_json_values);
    if (!open_.empty()) ++nodes_[open_.back()].size;
    nodes_.push_back(node);
    return true;
  }

  bool open(Type type) {
    add({type, 0, 0});
    open_.push_back(nodes_.size() - 1);
    check_limit("the JSON nesting depth", open_.size(), max_nesting_);
    return true;
  }

  bool close() {
    nodes_[open_.back()].value = nodes_.size() - open_.back() - 1;
    open_.pop_back();
    return true;
  }

  std::vector<Node>& nodes_;
  std::string& texts_;
  std::size_t max_nesting_;
  std::vector<std::size_t> open_;
};

} // namespace

Document::Document(std::string_view source, std::size_t max_nesting) {
  check_limit("the size of the JSON text", source.size(), limits::max_manifest_bytes);
  // nlohmann would skip the mark, and take a NUL for the end of the text.
  if (source.starts_with("\xEF\xBB\xBF")) malformed("invalid JSON: it has a byte-order mark");
  if (const std::size_t nul = source.find('\0'); nul != std::string_view::npos) {
    malformed("invalid JSON near byte {}: a NUL character", nul);
  }
  nodes_.reserve(source.size() / 6);
  TreeBuilder builder(nodes_, texts_, max_nesting);
  if (!nlohmann::json::sax_parse(source.data(), source.data() + source.size(), &builder)) {
    malformed("invalid JSON");
  }
}

void Value::expect(Type type, const char* description) const {
  if (node_->type != type) malformed("{} must be {}", quote(label_), description);
}

bool Value::boolean() const {
  expect(Type::boolean, "true or false");
  return node_->value != 0;
}

std::uint64_t Value::whole() const {
  expect(Type::whole, "a whole number from 0 to 2^64 - 1");
  return node_->value;
}

std::string_view Value::number() const {
  expect(Type::number, "a number");
  return {texts_ + node_->value, node_->size};
}

std::string_view Value::string() const {
  expect(Type::string, "a string");
  return {texts_ + node_->value, node_->size};
}

std::size_t Value::size() const {
  expect(Type::array, "an array");
  return node_->size;
}

std::vector<Value> Value::elements() const {
  std::vector<Value> out;
  out.reserve(size());
  for (const Node* child = node_ + 1; out.size() < node_->size; child = next_sibling(child)) {
    out.emplace_back(child, texts_, label_);
  }
  return out;
}

std::vector<Member> Value::members() const {
  expect(Type::object, "an object");
  std::vector<Member> out;
  out.reserve(node_->size);
  for (const Node* key = node_ + 1; out.size() < node_->size; key = next_sibling(key + 1)) {
    const std::string_view name(texts_ + key->value, key->size);
    out.push_back({name, {key + 1, texts_, name}});
  }
  return out;
}

std::optional<Value> Value::find(std::string_view key) const {
  expect(Type::object, "an object");
  std::optional<Value> found;
  for (const Node* node = node_ + 1; node != next_sibling(node_); node = next_sibling(node + 1)) {
    const std::string_view name(texts_ + node->value, node->size);
    if (name != key) continue;
    if (found) malformed("{} appears twice in {}", quote(key), quote(label_));
    found.emplace(node + 1, texts_, name);
  }
  return found;
}

Value Value::at(std::string_view key) const {
  const std::optional<Value> found = find(key);
  if (!found) malformed("{} is missing from {}", quote(key), quote(label_));
  return *found;
}

} // namespace dscheckpoint::json
