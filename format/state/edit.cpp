#include "format/state/edit.hpp"

#include "base/failure.hpp"
#include "format/names.hpp"
#include "format/placeholder.hpp"
#include "format/state/plain_values.hpp"
#include "format/state/tree.hpp"
#include "format/state/writer.hpp"

#include <algorithm>
#include <set>
#include <unordered_set>

namespace dscheckpoint::state {
namespace {

struct Child {
  std::string key;
  json::Value value;
};

// The values in a mapping, a list or a tuple. Nothing else can lose a part.
std::vector<Child> children_of(const json::Value& node) {
  std::vector<Child> children;
  const std::string_view tag = tag_of(node);
  if (is_mapping_tag(tag)) {
    for (const Entry& entry : entries_in(node.at(tag))) {
      children.push_back(
          {entry.key ? key_text(*entry.key) : std::string(entry.name.value_or("")), entry.value});
    }
  } else if (tag.empty() || tag == "tuple") {
    for (const json::Value& item : items_of(node)) {
      children.push_back({std::to_string(children.size()), item});
    }
  }
  return children;
}

// Copies a tree with the changes that its public members describe.
class Rewriter {
public:
  explicit Rewriter(const std::string& state) : tree(state), root(tree.root()) {}

  Tree tree;
  json::Value root;
  std::unordered_set<const json::Node*> dropped;
  std::vector<Child> added; // to the root, before its own entries
  std::function<Fate(std::string_view)> fate_of = [](std::string_view name) {
    return Fate{std::string(name)};
  };

  std::string run() {
    out_.begin_node(tree_key);
    copy(root);
    const auto shared = std::exchange(paths_, {});
    if (const auto layouts = tree.layouts()) copy_layouts(*layouts);
    out_.key("shared");
    out_.begin_union();
    for (const auto& [number, paths] : shared) {
      if (paths.size() < 2) continue;
      out_.key(std::to_string(number)).begin_array();
      for (const std::string& path : paths) out_.raw(path);
      out_.end_array();
    }
    return out_.end_union().end_node().take();
  }

private:
  // An index, or the name of a member.
  struct Step {
    std::size_t index = 0;
    std::optional<std::string_view> name = std::nullopt;
  };

  bool is_dropped(const json::Value& node) {
    const bool is_gone = dropped.contains(node.node());
    changed_count_ += is_gone ? 1 : 0;
    return is_gone;
  }

  void copy_at(Step step, const json::Value& node) {
    if (step.name) out_.key(*step.name);
    path_.push_back(step);
    copy(node);
    path_.pop_back();
  }

  void copy(const json::Value& node) {
    const std::size_t earlier_count = changed_count_;
    if (node.type() == json::Type::array) {
      out_.begin_array();
      for (std::size_t index = 0; const json::Value& item : node.elements()) {
        is_dropped(item) ? void(out_.null()) : copy_at({index}, item);
        ++index;
      }
      out_.end_array();
    } else if (node.type() == json::Type::object) {
      copy_node(node);
    } else {
      return void(out_.copy(node));
    }
    const std::optional<std::size_t> number = tree.shared_number(node);
    if (!number || changed_count_ != earlier_count) return;
    json::Writer path;
    path.begin_array();
    for (const Step& step : path_) step.name ? path.string(*step.name) : path.whole(step.index);
    paths_[*number].push_back(path.end_array().take());
  }

  void copy_node(const json::Value& node) {
    const std::string_view tag = tag_of(node);
    const bool gains = node.node() == root.node() && !added.empty();
    std::optional<Fate> fate;
    out_.begin_object();
    for (const auto& [key, value] : node.members()) {
      if (key == tag && is_tensor_tag(tag)) {
        fate = fate_of(value.string());
        if (!fate->name)
          malformed("the state tree names {}, which is no tensor", quote(value.string()));
        seen_.emplace(value.string());
        changed_count_ += fate->is_untied ? 1 : 0;
        out_.key(key).string(*fate->name);
      } else if (fate) {
        copy_tensor_member(key, value, *fate);
      } else if (key == tag && (tag == union_key || is_mapping_tag(tag))) {
        out_.key(key);
        path_.push_back({.name = key});
        tag == union_key ? copy_union(value) : copy_entries(value, gains);
        path_.pop_back();
      } else if (!gains || key != "metadata") { // which describes the names as they were
        copy_at({.name = key}, value);
      }
    }
    out_.end_object();
  }

  void copy_union(const json::Value& members) {
    out_.begin_object();
    for (const auto& [key, value] : members.members()) {
      if (!is_dropped(value)) copy_at({.name = key}, value);
    }
    out_.end_object();
  }

  void copy_entries(const json::Value& content, bool gains) {
    std::vector<Entry> entries;
    for (const Child& child : gains ? std::span(added) : std::span<Child>()) {
      entries.push_back({child.key, std::nullopt, child.value});
    }
    for (const Entry& entry : entries_in(content)) {
      if (!is_dropped(entry.value)) entries.push_back(entry);
    }
    out_.begin_array();
    for (std::size_t index = 1; const Entry& entry : entries) {
      entry.key ? out_.copy(*entry.key) : out_.string(entry.name.value_or(""));
      copy_at({index}, entry.value);
      index += 2;
    }
    out_.end_array();
  }

  void copy_tensor_member(std::string_view key, const json::Value& value, const Fate& fate) {
    if (key == "dtype" && fate.is_cast) return;
    if (key != "view") return copy_at({.name = key}, value);
    const Fate base = fate_of(value.at("of").string());
    if (!base.name || base.is_cast || fate.is_cast || base.is_computed || fate.is_computed) return;
    out_.key(key).begin_object();
    for (const json::Member& member : value.members()) {
      out_.key(member.key);
      member.key == "of" ? out_.string(*base.name) : out_.copy(member.value);
    }
    out_.end_object();
  }

  void copy_layouts(const json::Value& layouts) {
    out_.key("layouts").begin_object().key(union_key).begin_object();
    for (const auto& [key, table] : layouts.at(union_key).members()) {
      out_.key(key).begin_object().key("ranks").copy(table.at("ranks"));
      out_.key("arrays").begin_object();
      for (const auto& [name, layout] : table.at("arrays").members()) {
        const Fate fate = seen_.contains(name) ? fate_of(name) : Fate();
        if (!fate.name) continue;
        out_.key(*fate.name).begin_object();
        for (const json::Member& member : layout.members()) {
          copy_tensor_member(member.key, member.value, fate);
        }
        out_.end_object();
      }
      out_.end_object().end_object();
    }
    out_.end_object().key("size").copy(layouts.at("size")).end_object();
  }

  Writer out_;
  std::vector<Step> path_;                                // in the new tree
  std::map<std::size_t, std::vector<std::string>> paths_; // of the shared nodes, by their number
  std::unordered_set<std::string_view> seen_;             // the tensors that have been written
  std::size_t changed_count_ = 0;
};

// Finds the values that a selection leaves out.
class Selector {
public:
  Selector(const std::string& state, const Matches& matches, bool keeps)
      : rewriter_(state), matches_(matches), keeps_(keeps) {}

  std::optional<std::string> run() {
    visit(rewriter_.root, "", false);
    return rewriter_.dropped.empty() ? std::nullopt : std::optional(rewriter_.run());
  }

private:
  // Returns whether the node or anything below it has matched. It visits all of them, so that every
  // pattern gets its chance.
  bool visit(const json::Value& node, const std::string& name, bool is_inside_match) {
    const std::string_view tag = tag_of(node);
    bool has_matched = !name.empty() && matches_(name);
    if (is_tensor_tag(tag)) has_matched = matches_(node.at(tag).string()) || has_matched;
    bool any_below = false;
    const auto descend = [&](const json::Value& child, const std::string& below) {
      const bool has_match = visit(child, below, is_inside_match || has_matched);
      any_below = any_below || has_match;
      if (keeps_ && !has_match && !is_inside_match && !has_matched)
        rewriter_.dropped.insert(child.node());
    };
    if (tag == "per_rank") {
      for (const json::Member& rank : node.at(tag).at(union_key).members())
        descend(rank.value, name);
    }
    for (const Child& child : children_of(node)) descend(child.value, child_name(name, child.key));
    if (!keeps_ && has_matched && !name.empty()) rewriter_.dropped.insert(node.node());
    return has_matched || any_below;
  }

  Rewriter rewriter_;
  const Matches& matches_;
  bool keeps_;
};

// Moves the values below `node` whose names start with `prefix` to the root. Returns whether none
// is left. `whole` gets each container that the prefix names exactly.
bool hoist(Rewriter& rewriter, const json::Value& node, std::string_view prefix,
           std::vector<json::Value>& whole) {
  const std::vector<Child> children = children_of(node);
  if (prefix.empty() && !children.empty()) whole.push_back(node);
  const std::size_t earlier_count = rewriter.added.size();
  bool is_emptied = true;
  for (const auto& [key, value] : children) {
    bool is_gone = key.starts_with(prefix);
    if (is_gone) {
      rewriter.added.push_back({key.substr(prefix.size()), value});
    } else if (prefix.starts_with(key + ".")) {
      is_gone = hoist(rewriter, value, prefix.substr(key.size() + 1), whole);
    }
    if (is_gone) rewriter.dropped.insert(value.node());
    const bool is_gap = node.type() == json::Type::array && value.type() == json::Type::null;
    is_emptied = is_emptied && (is_gone || is_gap);
  }
  return is_emptied && rewriter.added.size() > earlier_count;
}

bool is_adapters(const Manifest& manifest, const json::Value& root) {
  std::set<std::string_view> placeholders;
  for (const FileInfo& file : manifest.files) {
    if (format::may_be_placeholder(file)) placeholders.insert(file.path);
  }
  return is_mapping_tag(tag_of(root)) &&
         std::ranges::all_of(children_of(root),
                             [&](const Child& child) { return placeholders.contains(child.key); });
}

// "model.safetensors" for "model-00001-of-00002.safetensors".
std::string name_of_set(std::string path) {
  constexpr std::string_view ending = "-00001-of-00002.safetensors";
  const std::size_t at = path.size() - std::min(path.size(), ending.size());
  if (path.size() > ending.size() && path[at] == '-' && path.substr(at + 6, 4) == "-of-") {
    path.erase(at, ending.find('.'));
  }
  return path;
}

} // namespace

std::optional<std::string> keep_values(const std::string& state, const Matches& matches) {
  return Selector(state, matches, true).run();
}

std::optional<std::string> drop_values(const std::string& state, const Matches& matches) {
  return Selector(state, matches, false).run();
}

void check_stripped(std::string_view prefix, std::string_view rest) {
  if (!rest.empty() && !rest.starts_with('.')) return;
  refuse("without the prefix {}, a name would be {}; the prefix must include its last dot",
         quote(prefix), quote(rest));
}

std::string strip_prefix(const std::string& state, std::string_view prefix) {
  Rewriter rewriter(state);
  std::vector<json::Value> whole;
  const bool is_emptied = hoist(rewriter, rewriter.root, prefix, whole);
  if (rewriter.added.empty()) refuse("no value to write starts with {}", quote(prefix));
  for (const Child& child : rewriter.added) check_stripped(prefix, child.key);
  if (is_emptied && whole.size() == 1 && children_of(whole[0]).size() == rewriter.added.size()) {
    rewriter.root = whole[0]; // which so keeps its class, and the types of its keys
    rewriter.added.clear();
    rewriter.dropped.clear();
    return rewriter.run();
  }
  if (!is_mapping_tag(tag_of(rewriter.root))) {
    refuse("the state is a list, so the prefix must name one of its items, and nothing else may be "
           "left");
  }
  std::set<std::string> keys;
  const auto claim = [&](const Child& child) {
    if (keys.insert(child.key).second) return;
    refuse("without the prefix, two values would be named {}", quote(child.key));
  };
  std::ranges::for_each(rewriter.added, claim);
  for (const Child& child : children_of(rewriter.root)) {
    if (!rewriter.dropped.contains(child.value.node())) claim(child);
  }
  return rewriter.run();
}

std::string follow_tensors(const std::string& state,
                           const std::function<Fate(std::string_view)>& fate_of) {
  Rewriter rewriter(state);
  rewriter.fate_of = fate_of;
  return rewriter.run();
}

std::string flat_state(const std::vector<std::string>& names) {
  Writer out;
  out.begin_node(tree_key).begin_items("dict");
  for (const std::string& name : names) {
    out.string(name);
    out.text_node("tensor", name);
  }
  return out.end_items().end_node().take();
}

std::optional<std::string> with_weight_files(const Manifest& manifest) {
  const auto is_sign = [](const FileInfo& file) {
    return format::may_be_placeholder(file) || (file.sealed && file.path == "trainer_state.json");
  };
  if (std::ranges::none_of(manifest.files, is_sign) || !is_tree(manifest.state))
    return std::nullopt;
  Rewriter rewriter(manifest.state);
  if (!is_adapters(manifest, rewriter.root)) return std::nullopt;
  std::map<std::string, std::vector<const FileInfo*>> sets;
  for (const FileInfo& file : manifest.files) {
    if (!file.tensors.empty()) sets[name_of_set(file.path)].push_back(&file);
  }
  if (sets.empty()) return std::nullopt;
  Writer out;
  out.begin_object();
  for (const auto& [name, files] : sets) {
    out.key(name);
    out.begin_items("dict");
    for (const FileInfo* file : files) {
      for (const std::size_t index : file->tensors) {
        out.string(format::key_in_file(manifest.tensors[index].name, file->path));
        out.text_node("tensor", manifest.tensors[index].name);
      }
    }
    out.end_items();
  }
  const json::Document weights(out.end_object().take());
  for (const auto& [name, node] : weights.root().members()) {
    rewriter.added.push_back({std::string(name), node});
  }
  return rewriter.run();
}

} // namespace dscheckpoint::state
