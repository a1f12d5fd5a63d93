// A parsed state tree, with what the members beside it say about its nodes.
#pragma once

#include "format/state/node.hpp"

#include <map>
#include <unordered_map>

namespace dscheckpoint::state {

bool is_tree(std::string_view state); // whether a manifest's state has a state tree

class Tree {
public:
  explicit Tree(std::string_view state); // throws ErrorKind::damaged unless is_tree()
  Tree(const Tree&) = delete;
  Tree& operator=(const Tree&) = delete;

  [[nodiscard]] json::Value root() const { return document_.root().at(tree_key); }
  [[nodiscard]] std::optional<json::Value> layouts() const {
    return document_.root().find("layouts");
  }

  // Nodes that were one object have the same number. Other nodes have none.
  [[nodiscard]] std::optional<std::size_t> shared_number(const json::Value& node) const;
  // A member of a tensor's node. A group's save keeps some beside the tree, and that of the lowest
  // rank is then returned.
  [[nodiscard]] std::optional<json::Value> tensor_member(const json::Value& node,
                                                         std::string_view key) const;

  // The stored tensors that `node` and all below it name. The value is true for one whose bytes
  // belong to something larger, such as a sparse or quantised tensor, or long `bytes`.
  using Tensors = std::map<std::string, bool, std::less<>>;
  [[nodiscard]] Tensors tensors_in(const json::Value& node) const;

private:
  void find_shared();
  void find_layouts();
  void add_tensors(const json::Value& node, bool is_part, Tensors& found) const;

  json::Document document_;
  std::unordered_map<const json::Node*, std::size_t> shared_;
  std::unordered_map<std::string_view, std::vector<json::Value>>
      layouts_; // by tensor, then by rank
};

// The value that the only rank of a `per_rank` node gave. Any other node is returned as it is.
json::Value without_lone_rank(const json::Value& node);

} // namespace dscheckpoint::state
