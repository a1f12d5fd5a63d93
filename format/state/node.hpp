// Reading the state tree: the JSON in which a manifest holds the structure and the plain values of
// a Python state. docs/state.md defines it. A list or a scalar is plain JSON. Every other value is
// a tagged node: an object whose first member names the node's kind and holds its content.
#pragma once

#include "format/json.hpp"

namespace dscheckpoint::state {

// The member of a manifest's state that holds the tree. A C++ program may store any other JSON.
inline constexpr std::string_view tree_key = "python";
// An object under this key takes the members of all ranks when their states are merged.
inline constexpr std::string_view union_key = "union";
// The class of a node that stands for a value which a conversion could not represent. Its content
// is a tuple: the name of the value's type, and a dictionary of the tensors that were inside it.
inline constexpr std::string_view opaque_class = "dscheckpoint.Opaque";

// Returns the name of the value at `key` inside the value named `parent`, such as "model.bias".
std::string child_name(std::string_view parent, std::string_view key);

// Returns the root node, or nothing if the state is not a tree.
std::optional<json::Value> tree_of(const json::Document& state);

// These accept a value of any type, and return nothing where it has no such part.
std::optional<json::Value> member_of(const json::Value& node, std::string_view key);
std::optional<std::string_view> tensor_name_of(const json::Value& node);

std::string_view tag_of(const json::Value& node); // empty for a list or a scalar
// The value at a string key of a mapping, or of an object whose content is a mapping.
std::optional<json::Value> entry_of(const json::Value& node, std::string_view key);
// The items of a list, a tuple or a set, or of an object whose content is one, such as a
// torch.Size.
std::vector<json::Value> items_of(const json::Value& node);

bool is_mapping_tag(std::string_view tag);
bool is_tensor_tag(std::string_view tag); // of a node whose content is the name of a stored tensor

// One entry of a mapping. `name` is set if the key is a string, and `key` otherwise.
struct Entry {
  std::optional<std::string_view> name;
  std::optional<json::Value> key;
  json::Value value;
};

// Takes a mapping node's content in either form: keys and values in turn, or a union.
std::vector<Entry> entries_in(const json::Value& content);

// Returns the entries with string keys of a mapping, or of an object whose content is a mapping,
// such as a Namespace. Returns none for any other node.
std::vector<json::Member> named_entries_of(const json::Value& node);

} // namespace dscheckpoint::state
