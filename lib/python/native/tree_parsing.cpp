// Parses the text of a state tree, which docs/state.md defines.
//
// The nodes become what json.loads would give, with one exception. A node that holds only scalars,
// bytes and built-in containers stays in the text, as a PlainNode. A load then builds its value
// straight from the text, and _state/decode.py walks only the nodes around tensors and objects.
#include "python/native/plain_values.hpp"

#include "base/text.hpp"
#include "format/json_cursor.hpp"

#include <array>
#include <bit>
#include <charconv>

namespace dscheckpoint::python {
namespace {

// The value of an "int", a "float", a "str" or a "bytes" node.
nb::object atom_value(std::string_view tag, std::string_view content) {
  const auto read_hex = [](std::string_view digits, std::uint64_t& bits) {
    const char* last = digits.data() + digits.size();
    const auto [end, error] = std::from_chars(digits.data(), last, bits, 16);
    return error == std::errc() && end == last;
  };
  std::uint64_t bits = 0;
  if (tag == "float") {
    if (content.size() != 16 || !read_hex(content, bits)) {
      PyErr_SetString(PyExc_ValueError, "a float needs 16 hexadecimal digits");
      throw nb::python_error();
    }
    return owned(PyFloat_FromDouble(std::bit_cast<double>(bits)));
  }
  if (tag == "int") {
    if (content.starts_with("0x") && read_hex(content.substr(2), bits)) {
      return owned(PyLong_FromUnsignedLongLong(bits));
    }
    if (content.starts_with("-0x") && read_hex(content.substr(3), bits) && bits <= INT64_MAX) {
      return owned(PyLong_FromLongLong(-static_cast<long long>(bits)));
    }
    return nb::handle(&PyLong_Type)(string_object(content), 16);
  }
  if (tag == "bytes") {
    return nb::module_::import_("binascii").attr("a2b_base64")(string_object(content));
  }
  const nb::object bytes = nb::handle(&PyBytes_Type).attr("fromhex")(string_object(content));
  return bytes.attr("decode")("utf-8", "surrogatepass");
}

bool is_atom_tag(std::string_view tag) {
  return tag == "int" || tag == "float" || tag == "str" || tag == "bytes";
}

bool is_collection_tag(std::string_view tag) {
  return tag == "tuple" || tag == "set" || tag == "frozenset";
}

constexpr std::string_view union_opening = R"({"union":{)";

// Looks ahead in a text that is known to be valid JSON, to find where a plain node ends.
class PlainFinder {
public:
  explicit PlainFinder(std::string_view source) : source_(source) {}

  // Returns the end of the array or object at `start`, or 0 if it is not a plain node. Calls must
  // come in the order of the text.
  std::size_t end_of(std::size_t start, unsigned nesting) {
    while (!mixed_.empty() && mixed_.back() < start) mixed_.pop_back();
    if (!mixed_.empty() && mixed_.back() == start) return 0;
    at_ = start;
    return skip_node(nesting) ? at_ : 0;
  }

private:
  bool skip(std::string_view expected) {
    if (!source_.substr(at_).starts_with(expected)) return false;
    at_ += expected.size();
    return true;
  }

  // Skips the rest of a string, and returns it as it is spelled.
  std::string_view skip_string() {
    const std::size_t start = at_;
    std::size_t at = start;
    while (at < source_.size() && source_[at] != '"') at += source_[at] == '\\' ? 2U : 1U;
    at_ = std::min(at + 1, source_.size());
    return source_.substr(start, at - start);
  }

  // Skips the nodes of an array or a union, and its closing bracket.
  bool skip_children(unsigned nesting) {
    static constexpr auto is_structure = [] {
      std::array<bool, 256> table{};
      for (const char mark : std::string_view("\"[]{}")) {
        table[static_cast<unsigned char>(mark)] = true;
      }
      return table;
    }();
    while (true) {
      std::size_t at = at_;
      while (at < source_.size() && !is_structure[static_cast<unsigned char>(source_[at])]) ++at;
      at_ = at;
      if (skip("\"")) {
        skip_string();
      } else if (skip("]") || skip("}")) {
        return true;
      } else if (!skip_node(nesting + 1)) {
        return false;
      }
    }
  }

  bool skip_tagged(unsigned nesting) {
    if (!skip("{\"")) return false;
    const std::string_view tag = skip_string();
    if (!skip(":")) return false;
    if (is_atom_tag(tag) && skip("\"")) {
      skip_string();
      return skip("}");
    }
    if (tag == "dict" && skip(union_opening)) return skip_children(nesting) && skip("}}");
    return (tag == "dict" || is_collection_tag(tag)) && skip("[") && skip_children(nesting) &&
           skip("}");
  }

  bool skip_node(unsigned nesting) {
    const std::size_t start = at_;
    // No save nests deeper, so the decoder is left to refuse such a tree.
    if (nesting <= max_state_depth + 1 &&
        (skip("[") ? skip_children(nesting) : skip_tagged(nesting))) {
      return true;
    }
    mixed_.push_back(start);
    return false;
  }

  std::string_view source_;
  std::size_t at_ = 0;
  // Where the nodes start that turned out not to be plain, the outermost last. Without this, the
  // text before a tensor would be searched once for each container around it.
  std::vector<std::size_t> mixed_;
};

std::string_view utf8_of(nb::handle string) {
  Py_ssize_t size = 0;
  const char* utf8 = PyUnicode_AsUTF8AndSize(string.ptr(), &size);
  if (utf8 == nullptr) throw nb::python_error();
  return {utf8, static_cast<std::size_t>(size)};
}

struct PlainNode {
  nb::object source; // the text of the whole tree
  std::size_t start = 0;
  std::size_t end = 0;
  nb::object opened; // null until the decoder needs the node's parts
  bool is_shared = false;

  [[nodiscard]] std::string_view spelling() const {
    return utf8_of(source).substr(start, end - start);
  }
};

// What a JSON value means in the tree.
enum class Role : std::uint8_t {
  other,       // nothing inside it is left in the text
  state,       // the object around the root node
  node,        // may become a PlainNode
  opened_node, // a node that stays a list or a dict, while its children may not
  content,     // of a container's node: an array of nodes, or an object with a union
  nodes,       // a union, whose members are nodes
};

Role role_of_member(Role object, std::string_view key, bool is_first) {
  switch (object) {
  case Role::state: return key == "python" ? Role::node : Role::other;
  case Role::content: return key == "union" ? Role::nodes : Role::other;
  case Role::nodes: return Role::node;
  case Role::other: return Role::other;
  case Role::node:
  case Role::opened_node: break;
  }
  if (!is_first) return key == "attributes" ? Role::opened_node : Role::other;
  if (key == "object") return Role::node;
  const bool has_children = key == "dict" || key == "ordered_dict" || key == "counter" ||
                            key == "per_rank" || is_collection_tag(key);
  return has_children ? Role::content : Role::other;
}

// Makes Python objects of one tree's text. The library has already checked that text's nesting.
class TreeParser {
public:
  explicit TreeParser(nb::handle source)
      : source_(nb::borrow(source)), cursor_(utf8_of(source)), finder_(utf8_of(source)) {}

  nb::object nodes_at(std::size_t start, Role role) {
    cursor_.seek(start);
    return json(role, 0);
  }

  nb::object value_at(std::size_t start) {
    cursor_.seek(start);
    return value();
  }

private:
  template <class Read> void read_until(char closing, Read read) {
    if (cursor_.accept(closing)) return;
    do {
      signals_.step();
      read();
    } while (cursor_.accept(','));
    cursor_.expect(closing);
  }

  template <class Read> nb::object list_of(Read read) {
    nb::list items;
    cursor_.expect('[');
    read_until(']', [&] { check_status(PyList_Append(items.ptr(), read().ptr())); });
    return items;
  }

  // read(key) returns the member's value. `key` is valid only until then.
  template <class Read> nb::object dict_of(Read read) {
    nb::dict members;
    cursor_.expect('{');
    read_until('}', [&] {
      const std::string_view name = cursor_.string();
      const nb::object key = key_object(name);
      cursor_.expect(':');
      check_status(PyDict_SetItem(members.ptr(), key.ptr(), read(name).ptr()));
    });
    return members;
  }

  // The records of a log repeat a few keys, which then share their objects and their hashes.
  nb::object key_object(std::string_view name) {
    std::size_t hash = name.size();
    for (const char letter : name.substr(0, 32)) {
      hash = hash * 31 + static_cast<unsigned char>(letter);
    }
    RecentKey& recent = recent_keys_[hash % recent_keys_.size()];
    if (!recent.object.is_valid() || recent.utf8 != name) {
      recent.object = string_object(name);
      recent.utf8 = utf8_of(recent.object);
    }
    return recent.object;
  }

  nb::object number() {
    const json::Number number = cursor_.number();
    if (number.magnitude && *number.magnitude <= INT64_MAX) {
      const auto magnitude = static_cast<long long>(*number.magnitude);
      return owned(PyLong_FromLongLong(number.spelling.front() == '-' ? -magnitude : magnitude));
    }
    double real = 0;
    if (!number.is_integer && parse_real(number.spelling, real).ec == std::errc()) {
      return owned(PyFloat_FromDouble(real));
    }
    PyTypeObject* type = number.is_integer ? &PyLong_Type : &PyFloat_Type;
    return nb::handle(type)(string_object(number.spelling));
  }

  nb::object word(std::string_view spelling, PyObject* meaning) {
    cursor_.word(spelling);
    return nb::borrow(meaning);
  }

  nb::object scalar(char first) {
    switch (first) {
    case '"': return string_object(cursor_.string());
    case 't': return word("true", Py_True);
    case 'f': return word("false", Py_False);
    case 'n': return word("null", Py_None);
    default: return number();
    }
  }

  // `nesting` counts the nodes around this value.
  nb::object json(Role role, unsigned nesting) {
    const char first = cursor_.peek();
    if (first != '[' && first != '{') return scalar(first);
    if (role == Role::node) {
      const std::size_t start = cursor_.offset();
      if (const std::size_t end = finder_.end_of(start, nesting); end != 0) {
        cursor_.seek(end);
        return nb::cast(PlainNode{source_, start, end, {}});
      }
    }
    const unsigned inner = nesting + (role == Role::node || role == Role::opened_node ? 1U : 0U);
    if (first == '[') {
      return list_of([&] { return json(role == Role::other ? role : Role::node, inner); });
    }
    bool is_first = true;
    return dict_of([&](std::string_view key) {
      return json(role_of_member(role, key, std::exchange(is_first, false)), inner);
    });
  }

  // Builds the value of a node that PlainFinder has accepted.
  nb::object value() {
    const char first = cursor_.peek();
    if (first == '[') return list_of([&] { return value(); });
    if (first != '{') return scalar(first);
    cursor_.expect('{');
    const std::string_view tag = cursor_.string(); // it has no escape, so it lies in the text
    cursor_.expect(':');
    nb::object made = tagged_value(tag);
    cursor_.expect('}');
    return made;
  }

  nb::object tagged_value(std::string_view tag) {
    if (tag == "dict") return cursor_.peek() == '[' ? entries() : union_entries();
    if (is_atom_tag(tag)) return atom_value(tag, cursor_.string());
    const nb::object items = value();
    if (tag == "tuple") return owned(PyList_AsTuple(items.ptr()));
    return owned(tag == "set" ? PySet_New(items.ptr()) : PyFrozenSet_New(items.ptr()));
  }

  nb::object entries() {
    nb::dict mapping;
    cursor_.expect('[');
    read_until(']', [&] {
      const nb::object key = cursor_.peek() == '"' ? key_object(cursor_.string()) : value();
      if (!cursor_.accept(',')) throw nb::value_error("a mapping needs a value for each key");
      check_status(PyDict_SetItem(mapping.ptr(), key.ptr(), value().ptr()));
    });
    return mapping;
  }

  nb::object union_entries() {
    cursor_.seek(cursor_.offset() + union_opening.size() - 1);
    nb::object mapping = dict_of([&](std::string_view /*key*/) { return value(); });
    cursor_.expect('}');
    return mapping;
  }

  struct RecentKey {
    nb::object object;
    std::string_view utf8;
  };

  nb::object source_;
  json::Cursor cursor_;
  PlainFinder finder_;
  SignalCheck signals_;
  std::array<RecentKey, 128> recent_keys_;
};

nb::object open_node(PlainNode& node) {
  if (!node.opened.is_valid()) {
    nb::object opened = TreeParser(node.source).nodes_at(node.start, Role::opened_node);
    if (!node.opened.is_valid()) node.opened = std::move(opened); // a signal may let others run
  }
  return node.opened;
}

// Returns the values of a list of nodes, and the positions of those that are left to the decoder:
// nodes that are not plain, that are or may hold a shared node, or whose target is not plain.
// `targets` is None, or has one for each node.
nb::tuple plain_values_of(const nb::list& nodes, nb::handle targets) {
  const nb::object values = owned(PyList_GetSlice(nodes.ptr(), 0, PY_SSIZE_T_MAX));
  nb::list pending;
  std::optional<TreeParser> parser;
  SignalCheck signals;
  for (Py_ssize_t i = 0, count = PyList_Size(values.ptr()); i < count; ++i) {
    signals.step();
    PyObject* node = PyList_GetItem(values.ptr(), i);
    const bool is_node_scalar = is_scalar(node);
    const PlainNode* plain = nullptr;
    if (!is_node_scalar && nb::isinstance<PlainNode>(node)) plain = nb::inst_ptr<PlainNode>(node);
    const bool can_build =
        is_node_scalar || (plain != nullptr && !plain->opened.is_valid() && !plain->is_shared);
    if (!can_build || (!targets.is_none() && !is_plain(nb::object(targets[i]), 0, signals))) {
      pending.append(i);
    } else if (plain != nullptr) {
      if (!parser) parser.emplace(plain->source);
      PyList_SetItem(values.ptr(), i, parser->value_at(plain->start).release().ptr());
    }
  }
  return nb::make_tuple(values, pending);
}

nb::list positions_of_type(const nb::list& values, nb::handle type) {
  nb::list positions;
  for (std::size_t position = 0; const nb::handle value : values) {
    if (value.type().is(type)) positions.append(position);
    ++position;
  }
  return positions;
}

} // namespace

void bind_tree_parsing(nb::module_& module) {
  nb::class_<PlainNode>(module, "PlainNode")
      .def("value",
           [](const PlainNode& self) { return TreeParser(self.source).value_at(self.start); })
      .def("open", open_node)
      .def_prop_ro("is_open", [](const PlainNode& self) { return self.opened.is_valid(); })
      .def("is_spelled_as",
           [](const PlainNode& self, const PlainNode& other) {
             return self.spelling() == other.spelling();
           })
      .def_rw("is_shared", &PlainNode::is_shared);
  module.def("parse_tree",
             [](const nb::str& source) { return TreeParser(source).nodes_at(0, Role::state); });
  module.def("plain_values", plain_values_of, nb::arg(), nb::arg().none());
  module.def("positions_of_type", positions_of_type);
  module.def("atom_value", atom_value);
}

} // namespace dscheckpoint::python
