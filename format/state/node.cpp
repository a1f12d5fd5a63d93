#include "format/state/node.hpp"

#include "base/text.hpp"

namespace dscheckpoint::state {
namespace {

std::optional<json::Member> tag_and_content(const json::Value& node) {
  if (node.type() != json::Type::object) return std::nullopt;
  const std::vector<json::Member> members = node.members();
  return members.empty() ? std::nullopt : std::optional(members.front());
}

} // namespace

std::string child_name(std::string_view parent, std::string_view key) {
  return parent.empty() ? std::string(key) : text("{}.{}", parent, key);
}

std::optional<json::Value> tree_of(const json::Document& state) {
  return member_of(state.root(), tree_key);
}

std::optional<json::Value> member_of(const json::Value& node, std::string_view key) {
  return node.type() == json::Type::object ? node.find(key) : std::nullopt;
}

std::optional<std::string_view> tensor_name_of(const json::Value& node) {
  const std::optional<json::Member> first = tag_and_content(node);
  const bool is_tensor =
      first && first->key == "tensor" && first->value.type() == json::Type::string;
  return is_tensor ? std::optional(first->value.string()) : std::nullopt;
}

std::string_view tag_of(const json::Value& node) {
  const std::optional<json::Member> first = tag_and_content(node);
  return first ? first->key : std::string_view();
}

std::optional<json::Value> entry_of(const json::Value& node, std::string_view key) {
  for (const json::Member& entry : named_entries_of(node)) {
    if (entry.key == key) return entry.value;
  }
  return std::nullopt;
}

std::vector<json::Value> items_of(const json::Value& node) {
  if (node.type() == json::Type::array) return node.elements();
  const std::string_view tag = tag_of(node);
  const bool has_items = tag == "object" || tag == "tuple" || tag == "set" || tag == "frozenset";
  return has_items ? items_of(node.at(tag)) : std::vector<json::Value>();
}

bool is_tensor_tag(std::string_view tag) {
  return tag == "tensor" || tag == "array" || tag == "blob";
}

bool is_mapping_tag(std::string_view tag) {
  return tag == "dict" || tag == "ordered_dict" || tag == "counter";
}

std::vector<Entry> entries_in(const json::Value& content) {
  std::vector<Entry> entries;
  if (content.type() == json::Type::object) {
    for (const auto& [name, value] : content.at(union_key).members()) {
      entries.push_back({name, std::nullopt, value});
    }
    return entries;
  }
  const std::vector<json::Value> items = content.elements();
  for (std::size_t i = 0; i + 1 < items.size(); i += 2) {
    entries.push_back(items[i].type() == json::Type::string
                          ? Entry{items[i].string(), std::nullopt, items[i + 1]}
                          : Entry{std::nullopt, items[i], items[i + 1]});
  }
  return entries;
}

std::vector<json::Member> named_entries_of(const json::Value& node) {
  const auto mapping = tag_and_content(member_of(node, "object").value_or(node));
  if (!mapping || !is_mapping_tag(mapping->key)) return {};
  std::vector<json::Member> named;
  for (const Entry& entry : entries_in(mapping->value)) {
    if (entry.name) named.push_back({*entry.name, entry.value});
  }
  return named;
}

} // namespace dscheckpoint::state
