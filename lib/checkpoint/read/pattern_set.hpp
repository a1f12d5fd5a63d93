// Matches names against many patterns at once. glob.cpp implements it, beside matches().
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace dscheckpoint::checkpoint {

// Each pattern means what it does to matches(). Whole names are looked up in a hash table and globs
// share a trie, so a name costs its length times the globs that fit it so far, however many
// patterns there are. One thread at a time may use it.
class PatternSet {
public:
  explicit PatternSet(std::vector<std::string> patterns);
  PatternSet(const PatternSet&) = delete; // it holds views of its own strings
  PatternSet& operator=(const PatternSet&) = delete;

  [[nodiscard]] bool empty() const { return patterns_.empty(); }

  // Whether any pattern matches `name`. It remembers all those that do.
  bool match(std::string_view name);
  [[nodiscard]] bool has_matched(std::string_view pattern) const { return matched_.at(pattern); }
  // The first pattern that no name has matched so far.
  [[nodiscard]] std::optional<std::string_view> first_unmatched() const;

  // The work that all calls of match() have done, as a count of trie edges tried or followed.
  [[nodiscard]] std::uint64_t step_count() const { return step_count_; }

private:
  struct Node {
    std::map<char32_t, std::size_t> by_character;
    std::map<std::string_view, std::size_t> by_set; // `?` and `[...]`
    // For each character met so far, the children in `by_set` that it leads to.
    std::map<char32_t, std::vector<std::size_t>> sets_holding;
    std::size_t after_star = 0; // 0, the root, stands for none
    bool is_star = false;
    std::vector<bool*> ending; // the entries of matched_ for the globs that end here
    std::uint64_t last_round = 0;
  };

  void add_glob(std::string_view glob);
  void reach(std::size_t node);
  void follow(std::size_t node, char32_t character);

  std::vector<std::string> patterns_;
  std::unordered_map<std::string_view, bool> matched_;
  std::vector<Node> nodes_;
  std::vector<std::size_t> active_;
  std::vector<std::size_t> reached_; // in this round, which is one character of a name
  std::uint64_t round_ = 0;
  std::uint64_t step_count_ = 0;
};

} // namespace dscheckpoint::checkpoint
