// JSON, read into a compact tree and written as a stream.
//
// nlohmann-json only words the syntax errors. Its parser and its tree take several times the memory
// and time of these for a large manifest, and it has no streaming writer.
#pragma once

#include "dscheckpoint/limits.hpp"

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace dscheckpoint::json {

enum class Type : std::uint8_t { null, boolean, whole, number, string, array, object };

// One value, or one key. Nodes lie in document order, so a container's children follow it.
struct Node {
  Type type;
  std::uint32_t size;  // bytes of text, or the count of elements or members
  std::uint64_t value; // the number, the text's place, or the count of nodes inside
};

struct Member;

// A view into a Document. Asking for the wrong type throws ErrorKind::damaged, naming `label`.
class Value {
public:
  Value(const Node* node, const char* texts, std::string_view label)
      : node_(node), texts_(texts), label_(label) {}

  [[nodiscard]] const Node* node() const { return node_; } // identifies the value in its document
  [[nodiscard]] Type type() const { return node_->type; }
  [[nodiscard]] bool boolean() const;
  [[nodiscard]] std::uint64_t whole() const;     // an integer from 0 to 2^64 - 1
  [[nodiscard]] std::string_view number() const; // any other number, as it was written
  [[nodiscard]] std::string_view string() const;
  [[nodiscard]] std::size_t size() const; // of an array
  [[nodiscard]] std::vector<Value> elements() const;
  [[nodiscard]] std::vector<Member> members() const;                   // in document order
  [[nodiscard]] std::optional<Value> find(std::string_view key) const; // a repeated key is an error
  [[nodiscard]] Value at(std::string_view key) const;

private:
  void expect(Type type, const char* description) const;

  const Node* node_;
  const char* texts_;
  std::string_view label_;
};

struct Member {
  std::string_view key;
  Value value;
};

class Document {
public:
  // Throws ErrorKind::damaged unless `source` is exactly one JSON value in UTF-8.
  explicit Document(std::string_view source, std::size_t max_nesting = limits::max_json_nesting);
  [[nodiscard]] Value root() const { return {nodes_.data(), texts_.data(), "the document"}; }

private:
  std::vector<Node> nodes_;
  std::string texts_;
};

// Writes compact JSON, with the commas. Control characters are escaped, and bytes that are not
// UTF-8 become U+FFFD, so the result is always valid and safe to print.
class Writer {
public:
  Writer& begin_object();
  Writer& end_object();
  Writer& begin_array();
  Writer& end_array();
  Writer& key(std::string_view name);
  Writer& string(std::string_view value);
  Writer& whole(std::uint64_t value);
  Writer& wholes(std::span<const std::uint64_t> values); // an array
  Writer& strings(std::span<const std::string> values);  // an array
  Writer& real(double value);                            // null if it is not finite
  Writer& boolean(bool value);
  Writer& null();
  Writer& copy(const Value& value);
  Writer& raw(std::string_view valid_json);
  Writer& new_line(); // before the next key or element

  [[nodiscard]] std::size_t value_count() const { return value_count_; } // at least; keys too
  [[nodiscard]] std::string take() { return std::move(out_); }

private:
  void separate();

  std::string out_;
  std::size_t value_count_ = 0;
  bool needs_comma_ = false;
};

} // namespace dscheckpoint::json
