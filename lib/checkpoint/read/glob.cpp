#include "base/text.hpp"
#include "checkpoint/read/pattern_set.hpp"
#include "dscheckpoint/reader.hpp"

namespace dscheckpoint {
namespace {

char32_t take_character(std::string_view& rest) {
  char32_t character = 0;
  const std::size_t length = decode_utf8(rest, character);
  rest.remove_prefix(length == 0 ? 1 : length);
  return character;
}

bool is_negated_set(std::string_view pattern) {
  return pattern.starts_with("[!") || pattern.starts_with("[^");
}

// The position of the `]` that ends the set at the start of `pattern`, or npos if there is no set.
std::size_t end_of_set(std::string_view pattern) {
  if (!pattern.starts_with('[')) return pattern.npos;
  return pattern.find(']', is_negated_set(pattern) ? 3 : 2);
}

// Takes one element other than `*` off `pattern`, and says whether it matches `character`.
bool take_element(std::string_view& pattern, char32_t character) {
  const bool negated = is_negated_set(pattern);
  const std::size_t first = negated ? 2 : 1;
  const std::size_t close = end_of_set(pattern);
  if (close == pattern.npos) {
    const char32_t wanted = take_character(pattern);
    return wanted == '?' || wanted == character;
  }
  bool found = false;
  for (std::string_view set = pattern.substr(first, close - first); !set.empty();) {
    const char32_t low = take_character(set);
    char32_t high = low;
    if (set.size() > 1 && set.front() == '-') {
      set.remove_prefix(1);
      high = take_character(set);
    }
    found = found || (low <= character && character <= high);
  }
  pattern.remove_prefix(close + 1);
  return found != negated;
}

} // namespace

bool matches(std::string_view pattern, std::string_view name) {
  if (pattern == name) return true;
  // The backtracking point, for when the last `*` has to match one more character.
  std::optional<std::string_view> after_star;
  std::string_view swallowed_to;
  while (!name.empty()) {
    if (pattern.starts_with('*')) {
      pattern.remove_prefix(1);
      after_star = pattern;
      swallowed_to = name;
    } else if (pattern.empty() || !take_element(pattern, take_character(name))) {
      if (!after_star) return false;
      take_character(swallowed_to);
      pattern = *after_star;
      name = swallowed_to;
    }
  }
  return pattern.find_first_not_of('*') == pattern.npos;
}

namespace checkpoint {

PatternSet::PatternSet(std::vector<std::string> patterns)
    : patterns_(std::move(patterns)), nodes_(1) {
  for (const std::string& pattern : patterns_) {
    const bool is_new = matched_.emplace(pattern, false).second;
    if (is_new && pattern.find_first_of("*?[") != pattern.npos) add_glob(pattern);
  }
}

void PatternSet::add_glob(std::string_view glob) {
  std::size_t node = 0;
  for (std::string_view rest = glob; !rest.empty();) {
    const bool is_star = rest.starts_with('*');
    const std::size_t last = is_star || rest.starts_with('?') ? 0 : end_of_set(rest);
    std::size_t* edge = nullptr;
    if (last == rest.npos) {
      edge = &nodes_[node].by_character[take_character(rest)];
    } else {
      const std::string_view element = rest.substr(0, last + 1);
      rest.remove_prefix(element.size());
      if (is_star && nodes_[node].is_star) continue;
      edge = is_star ? &nodes_[node].after_star : &nodes_[node].by_set[element];
    }
    if (*edge == 0) *edge = nodes_.size();
    node = *edge;
    if (node == nodes_.size()) nodes_.emplace_back().is_star = is_star;
  }
  nodes_[node].ending.push_back(&matched_.at(glob));
}

void PatternSet::reach(std::size_t node) {
  // A star may match nothing, so the node after one is reached along with its parent.
  do {
    ++step_count_;
    if (nodes_[node].last_round == round_) return;
    nodes_[node].last_round = round_;
    reached_.push_back(node);
    node = nodes_[node].after_star;
  } while (node != 0);
}

void PatternSet::follow(std::size_t node, char32_t character) {
  Node& from = nodes_[node];
  if (from.is_star) reach(node);
  if (const auto edge = from.by_character.find(character); edge != from.by_character.end()) {
    reach(edge->second);
  }
  if (from.by_set.empty()) return;
  const auto [holding, is_new] = from.sets_holding.try_emplace(character);
  if (is_new) {
    step_count_ += from.by_set.size();
    for (const auto& [set, child] : from.by_set) {
      std::string_view element = set;
      if (take_element(element, character)) holding->second.push_back(child);
    }
  }
  for (const std::size_t child : holding->second) reach(child);
}

bool PatternSet::match(std::string_view name) {
  const auto whole = matched_.find(name);
  bool found = whole != matched_.end();
  if (found) whole->second = true;
  ++round_;
  reached_.clear();
  reach(0);
  while (!name.empty() && !reached_.empty()) {
    const char32_t character = take_character(name);
    ++round_;
    active_.swap(reached_);
    reached_.clear();
    for (const std::size_t node : active_) follow(node, character);
  }
  for (const std::size_t node : reached_) {
    for (bool* matched : nodes_[node].ending) found = *matched = true;
  }
  return found;
}

std::optional<std::string_view> PatternSet::first_unmatched() const {
  for (const std::string& pattern : patterns_) {
    if (!has_matched(pattern)) return pattern;
  }
  return std::nullopt;
}

} // namespace checkpoint
} // namespace dscheckpoint
