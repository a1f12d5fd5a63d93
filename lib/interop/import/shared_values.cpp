#include "interop/import/shared_values.hpp"

#include "base/text.hpp"
#include "format/checksum.hpp"
#include "format/state/writer.hpp"

#include <algorithm>

namespace dscheckpoint::interop {
namespace {

// No node of a finished tree starts with this member.
constexpr std::string_view marker_key = "#";

std::uint64_t first_byte(const PlacedTensor& tensor) {
  return tensor.view.offset * tensor.view.element_bytes;
}

// Whether the two are tied, and so are already one tensor in the manifest.
bool has_same_elements(const PlacedTensor& one, const PlacedTensor& other) {
  if (one.dtype != other.dtype || one.view.offset != other.view.offset ||
      one.view.shape != other.view.shape) {
    return false;
  }
  for (std::size_t axis = 0; axis < one.view.shape.size(); ++axis) {
    if (one.view.shape[axis] != 1 && one.view.strides[axis] != other.view.strides[axis])
      return false;
  }
  return true;
}

// Copies a tree, adding its views and replacing its markers by their paths.
class TreeRewriter {
public:
  explicit TreeRewriter(const std::map<std::string, std::string, std::less<>>& views)
      : views_(views) {}

  std::string run(const json::Value& tree) {
    out_.begin_node(state::tree_key);
    copy(tree);
    std::erase_if(paths_, [](const auto& entry) { return entry.second.size() < 2; });
    if (paths_.empty()) return out_.end_node().take();
    out_.key("shared");
    out_.begin_union();
    for (const auto& [number, paths] : paths_) {
      json::Writer list;
      list.begin_array();
      for (const std::string& path : paths) list.raw(path);
      const std::string entry = list.end_array().take();
      out_.key(format::to_hex(format::checksum(bytes_of(entry)))).raw(entry);
    }
    return out_.end_union().end_node().take();
  }

private:
  void copy(const json::Value& node) {
    if (node.type() == json::Type::object) return copy_members(node.members());
    if (node.type() != json::Type::array) return static_cast<void>(out_.copy(node));
    out_.begin_array();
    for (std::uint64_t index = 0; const json::Value& item : node.elements()) {
      path_.push_back(std::to_string(index++));
      copy(item);
      path_.pop_back();
    }
    out_.end_array();
  }

  void copy_members(const std::vector<json::Member>& members) {
    if (members.size() == 2 && members[0].key == marker_key &&
        members[0].value.type() == json::Type::whole) {
      json::Writer path;
      path.begin_array();
      for (const std::string& step : path_) path.raw(step);
      paths_[members[0].value.whole()].push_back(path.end_array().take());
      return copy(members[1].value);
    }
    out_.begin_object();
    for (const auto& [key, value] : members) {
      out_.key(key);
      path_.push_back(json::Writer().string(key).take());
      copy(value);
      path_.pop_back();
    }
    if (!members.empty() && members[0].key == "tensor" &&
        members[0].value.type() == json::Type::string) {
      const auto view = views_.find(members[0].value.string());
      if (view != views_.end()) out_.key("view").raw(view->second);
    }
    out_.end_object();
  }

  const std::map<std::string, std::string, std::less<>>& views_;
  state::Writer out_;
  std::vector<std::string> path_;                           // each step as JSON
  std::map<std::uint64_t, std::vector<std::string>> paths_; // by the number of their marker
};

} // namespace

void SharedValues::add_storage(std::vector<PlacedTensor> tensors) {
  if (tensors.size() < 2) return;
  // Of those that start together, the one that reaches furthest comes first, and then a dense one.
  std::ranges::stable_sort(tensors, {}, [](const PlacedTensor& tensor) {
    return std::tuple(first_byte(tensor), ~tensor.view.reach_bytes(), !tensor.view.is_dense());
  });
  const PlacedTensor* base = nullptr;
  for (const PlacedTensor& tensor : tensors) {
    if (base == nullptr || tensor.view.reach_bytes() > base->view.reach_bytes()) {
      if (tensor.view.is_dense()) base = &tensor;
    } else if (!has_same_elements(tensor, *base)) {
      json::Writer view;
      view.begin_object().key("of").string(base->name);
      view.key("of_strides").wholes(base->view.strides);
      view.key("offset").whole(first_byte(tensor) - first_byte(*base));
      views_[tensor.name] = view.key("strides").wholes(tensor.view.strides).end_object().take();
    }
  }
}

void SharedValues::begin_marker(json::Writer& tree, std::uint64_t number) {
  tree.begin_object().key(marker_key).whole(number).key("node");
}

void SharedValues::end_marker(json::Writer& tree) { tree.end_object(); }

std::string SharedValues::finish(std::string state) const {
  if (views_.empty() && marker_count_ == 0) return state;
  const json::Document document(state, 2 * limits::max_json_nesting); // markers add levels
  return TreeRewriter(views_).run(document.root().at(state::tree_key));
}

} // namespace dscheckpoint::interop
