#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/json.hpp"
#include "format/json_cursor.hpp"

namespace dscheckpoint::json {
namespace {

const Node* next_sibling(const Node* node) {
  return node + 1 + (node->type == Type::array || node->type == Type::object ? node->value : 0);
}

// Checks the syntax and the limits of a text, and tells a Listener what it finds.
template <class Listener> class Parser {
public:
  Parser(std::string_view source, std::size_t max_nesting, Listener& listener)
      : cursor_(source), max_nesting_(max_nesting), listener_(listener) {
    check_limit("the size of the JSON text", source.size(), limits::max_manifest_bytes);
    if (source.starts_with("\xEF\xBB\xBF")) malformed("invalid JSON: it has a byte-order mark");
    // The cursor takes a NUL for the end of the text.
    if (const std::size_t nul = source.find('\0'); nul != std::string_view::npos) {
      malformed("invalid JSON near byte {}: a NUL character", nul);
    }
  }

  void parse() {
    value(0);
    if (cursor_.peek() != '\0') cursor_.refuse_syntax();
  }

private:
  void value(std::size_t depth) {
    if (count_++ > limits::max_json_values) {
      check_limit("the number of JSON values", count_ - 1, limits::max_json_values);
    }
    switch (cursor_.peek()) {
    case '[': return container(Type::array, depth + 1);
    case '{': return container(Type::object, depth + 1);
    case '"': return listener_.string(cursor_.string());
    case 't': return word("true", {Type::boolean, 0, 1});
    case 'f': return word("false", {Type::boolean, 0, 0});
    case 'n': return word("null", {Type::null, 0, 0});
    default: return listener_.number(cursor_.number());
    }
  }

  void word(std::string_view spelling, const Node& node) {
    cursor_.word(spelling);
    listener_.word(node);
  }

  void container(Type type, std::size_t depth) {
    if (depth > max_nesting_) check_limit("the JSON nesting depth", depth, max_nesting_);
    const bool is_object = type == Type::object;
    const char closing = is_object ? '}' : ']';
    cursor_.expect(is_object ? '{' : '[');
    const std::size_t opened = listener_.open(type);
    std::uint32_t size = 0;
    if (!cursor_.accept(closing)) {
      do {
        is_object ? member(depth) : value(depth);
        ++size;
      } while (cursor_.accept(','));
      cursor_.expect(closing);
    }
    listener_.close(opened, size);
  }

  void member(std::size_t depth) {
    ++count_;
    const bool is_wanted = listener_.key(cursor_.string(), depth);
    cursor_.expect(':');
    const std::size_t start = cursor_.offset();
    const std::size_t irregular_count = cursor_.irregular_count;
    value(depth);
    if (is_wanted) {
      listener_.found(start, cursor_.offset(), cursor_.irregular_count == irregular_count);
    }
  }

  Cursor cursor_;
  std::size_t max_nesting_;
  Listener& listener_;
  std::size_t count_ = 0; // of values and keys
};

// A Listener that ignores everything.
struct Deaf {
  static void word(const Node& /*node*/) {}
  static void number(const Number& /*number*/) {}
  static void string(std::string_view /*value*/) {}
  // Returns a number that close() gets back.
  static std::size_t open(Type /*type*/) { return 0; }
  static void close(std::size_t /*opened*/, std::uint32_t /*size*/) {}
  // Returns whether found() should be told where the member's value lies.
  static bool key(std::string_view /*name*/, std::size_t /*depth*/) { return false; }
  static void found(std::size_t /*start*/, std::size_t /*end*/, bool /*is_regular*/) {}
};

class TreeBuilder : public Deaf {
public:
  TreeBuilder(std::vector<Node>& nodes, std::string& texts) : nodes_(nodes), texts_(texts) {}

  void word(const Node& node) { nodes_.push_back(node); }
  void string(std::string_view value) { add_text(Type::string, value); }

  void number(const Number& number) {
    if (!number.magnitude || number.spelling.starts_with('-')) {
      return add_text(Type::number, number.spelling);
    }
    nodes_.push_back({Type::whole, 0, *number.magnitude});
  }

  bool key(std::string_view name, std::size_t /*depth*/) {
    string(name);
    return false;
  }

  std::size_t open(Type type) {
    nodes_.push_back({type, 0, 0});
    return nodes_.size() - 1;
  }

  void close(std::size_t opened, std::uint32_t size) {
    nodes_[opened].size = size;
    nodes_[opened].value = nodes_.size() - opened - 1;
  }

private:
  void add_text(Type type, std::string_view value) {
    nodes_.push_back({type, static_cast<std::uint32_t>(value.size()), texts_.size()});
    texts_ += value;
  }

  std::vector<Node>& nodes_;
  std::string& texts_;
};

// Finds the first member of the root object that has the wanted name.
struct MemberFinder : Deaf {
  explicit MemberFinder(std::string_view name) : wanted(name) {}

  [[nodiscard]] bool key(std::string_view name, std::size_t depth) const {
    return depth == 1 && end == 0 && name == wanted;
  }

  void found(std::size_t value_start, std::size_t value_end, bool value_is_regular) {
    start = value_start;
    end = value_end;
    is_regular = value_is_regular;
  }

  std::string_view wanted;
  std::size_t start = 0;
  std::size_t end = 0;
  bool is_regular = false;
};

// Drops the white space of a valid text, and spells its strings as a Writer does.
std::string regularised(std::string_view source) {
  std::string out;
  out.reserve(source.size());
  Cursor cursor(source);
  std::size_t copied = 0;
  for (std::size_t at = 0; at < source.size();) {
    if (source[at] > '"') {
      ++at;
      continue;
    }
    std::string replacement;
    std::size_t end = at + 1;
    if (source[at] == '"') {
      cursor.seek(at);
      const std::size_t irregular_count = cursor.irregular_count;
      const std::string_view value = cursor.string();
      end = cursor.offset();
      if (cursor.irregular_count == irregular_count) {
        at = end;
        continue;
      }
      replacement = Writer().string(value).take();
    }
    out.append(source, copied, at - copied).append(replacement);
    at = copied = end;
  }
  out.append(source, copied);
  return out;
}

} // namespace

Document::Document(std::string_view source, std::size_t max_nesting) {
  TreeBuilder builder(nodes_, texts_);
  Parser parser(source, max_nesting, builder);
  nodes_.reserve(source.size() / 6);
  parser.parse();
}

std::size_t checked_size(std::string_view source) {
  struct : Deaf {
    void close(std::size_t /*opened*/, std::uint32_t size) { last_size = size; }
    std::size_t last_size = 0; // the root is closed last
  } counter;
  Parser(source, limits::max_json_nesting, counter).parse();
  return counter.last_size;
}

std::optional<SplitDocument> split_off_member(std::string_view source, std::string_view key) {
  MemberFinder finder(key);
  Parser(source, limits::max_json_nesting, finder).parse();
  if (finder.end == 0) return std::nullopt;
  const std::string_view value = source.substr(finder.start, finder.end - finder.start);
  return SplitDocument{text("{}null{}", source.substr(0, finder.start), source.substr(finder.end)),
                       finder.is_regular ? std::string(value) : regularised(value)};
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
