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

// Patterns have the same meaning as in matches(). Literal names are looked up in a hash table and
// globs share a trie, so the cost of a name is its length times the number of globs that match a
// prefix of it, however many patterns there are. Only one thread at a time may use a PatternSet.
class PatternSet {
public:
  explicit PatternSet(std::vector<std::string> patterns);
  PatternSet(const PatternSet&) = delete; // members hold views into `patterns_`
  PatternSet& operator=(const PatternSet&) = delete;

  [[nodiscard]] bool empty() const { return patterns_.empty(); }

  // Returns whether any pattern matches `name`, and records every pattern that does.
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
    // A cache: for each character seen so far, the children in `by_set` whose set contains it.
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
  std::vector<std::size_t> reached_; // nodes reached in this round; a round consumes one character
  std::uint64_t round_ = 0;
  std::uint64_t step_count_ = 0;
};

} // namespace dscheckpoint::checkpoint
