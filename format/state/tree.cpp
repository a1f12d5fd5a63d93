#include "format/state/tree.hpp"

#include "base/failure.hpp"

#include <algorithm>

namespace dscheckpoint::state {

bool is_tree(std::string_view state) {
  return state.find(tree_key) != state.npos && tree_of(json::Document(state));
}

Tree::Tree(std::string_view state) : document_(state) {
  find_shared();
  find_layouts();
}

void Tree::find_shared() {
  const std::optional<json::Value> sets = document_.root().find("shared");
  if (!sets) return;
  // Many paths may lead through one large container, which is therefore indexed only once.
  using Children = std::map<std::string, json::Value, std::less<>>;
  std::unordered_map<const json::Node*, Children> members;
  std::unordered_map<const json::Node*, std::vector<json::Value>> elements;
  const auto child = [&](const json::Value& parent, const json::Value& step) {
    if (step.type() == json::Type::string) {
      const auto [own, is_new] = members.try_emplace(parent.node());
      for (const json::Member& each : is_new ? parent.members() : std::vector<json::Member>()) {
        own->second.emplace(each.key, each.value);
      }
      const auto found = own->second.find(step.string());
      if (found != own->second.end()) return found->second;
    } else {
      const auto [own, is_new] = elements.try_emplace(parent.node());
      if (is_new) own->second = parent.elements();
      if (step.whole() < own->second.size()) return own->second[step.whole()];
    }
    malformed("a path of a shared value leads nowhere in the state tree");
  };
  for (std::size_t number = 0; const json::Member& set : sets->at(union_key).members()) {
    for (const json::Value& path : set.value.elements()) {
      json::Value node = root();
      for (const json::Value& step : path.elements()) node = child(node, step);
      shared_[node.node()] = number;
    }
    ++number;
  }
}

void Tree::find_layouts() {
  const std::optional<json::Value> all = layouts();
  if (!all) return;
  std::map<std::pair<std::size_t, std::string_view>, json::Value> tables; // in the order of ranks
  for (const json::Member& table : all->at(union_key).members()) {
    for (const json::Member& rank : table.value.at("ranks").at(union_key).members()) {
      tables.emplace(std::pair(rank.key.size(), rank.key), table.value);
    }
  }
  std::unordered_map<const json::Node*, bool> seen;
  for (const auto& [rank, table] : tables) {
    if (!seen.emplace(table.node(), true).second) continue;
    for (const json::Member& array : table.at("arrays").members()) {
      layouts_[array.key].push_back(array.value);
    }
  }
}

std::optional<std::size_t> Tree::shared_number(const json::Value& node) const {
  const auto found = shared_.find(node.node());
  return found == shared_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<json::Value> Tree::tensor_member(const json::Value& node,
                                               std::string_view key) const {
  if (const std::optional<json::Value> own = node.find(key)) return own;
  const auto found = layouts_.find(node.at(tag_of(node)).string());
  return found == layouts_.end() ? std::nullopt : found->second.front().find(key);
}

Tree::Tensors Tree::tensors_in(const json::Value& node) const {
  Tensors found;
  add_tensors(node, false, found);
  return found;
}

void Tree::add_tensors(const json::Value& node, bool is_part, Tensors& found) const {
  if (node.type() == json::Type::array) {
    for (const json::Value& item : node.elements()) add_tensors(item, is_part, found);
  }
  const std::string_view tag = tag_of(node);
  if (tag.empty()) return;
  const bool is_union = tag == union_key; // its keys are the user's
  if (tag == "object") {
    const std::optional<json::Value> kind = node.find("kind");
    is_part = is_part || (kind && kind->string() == "tensor") ||
              node.at("class").string() == "torch.sparse";
  }
  for (const json::Member& member : (is_union ? node.at(tag) : node).members()) {
    add_tensors(member.value, is_part, found);
  }
  if (!is_tensor_tag(tag)) return;
  const std::string_view name = node.at(tag).string();
  const auto [entry, is_new] = found.emplace(name, is_part || tag == "blob");
  const auto layouts = layouts_.find(name);
  if (!is_new || layouts == layouts_.end()) return;
  for (const json::Value& layout : layouts->second) {
    if (const auto attributes = layout.find("attributes")) add_tensors(*attributes, is_part, found);
  }
}

json::Value without_lone_rank(const json::Value& node) {
  if (tag_of(node) != "per_rank") return node;
  const std::vector<json::Member> ranks = node.at("per_rank").at(union_key).members();
  return ranks.size() == 1 ? ranks.front().value : node;
}

} // namespace dscheckpoint::state
