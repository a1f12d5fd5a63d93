// Many patterns at once: the answers of matches(), for work that does not grow with their number.
#include "checkpoint/read/pattern_set.hpp"
#include "unit/common.hpp"

#include <random>

namespace dscheckpoint::testing {

TEST_CASE("a set of patterns matches what its patterns do one by one", "[options]") {
  const std::vector<std::string> alphabet{"a", "b", "é", ".", "*", "?", "[", "]", "!", "-", "[ab]"};
  std::mt19937 generator(1); // NOLINT(cert-msc*)
  const auto random_text = [&] {
    std::string out;
    for (auto length = generator() % 6; length > 0; --length) {
      out += alphabet[generator() % alphabet.size()];
    }
    return out;
  };
  for (int round = 0; round < 1000; ++round) {
    std::vector<std::string> patterns(6);
    for (std::string& pattern : patterns) pattern = random_text();
    checkpoint::PatternSet set(patterns);
    std::map<std::string, bool> used;
    for (const std::string& name : {random_text(), random_text(), random_text(), patterns[0]}) {
      CAPTURE(patterns, name);
      bool expected = false;
      for (const std::string& pattern : patterns) {
        if (matches(pattern, name)) expected = used[pattern] = true;
      }
      REQUIRE(set.match(name) == expected);
      for (const std::string& each : patterns) REQUIRE(set.has_matched(each) == used[each]);
    }
  }
}

TEST_CASE("the work of matching a name does not grow with the number of patterns", "[options]") {
  constexpr std::size_t count = 2000;
  const auto check = [&](const auto& pattern_of, const auto& name_of) {
    std::vector<std::string> patterns;
    for (std::size_t i = 0; i < count; ++i) patterns.push_back(pattern_of(std::to_string(i)));
    checkpoint::PatternSet set(patterns);
    for (std::size_t i = 0; i < count; ++i) REQUIRE(set.match(name_of(std::to_string(i))));
    CHECK_FALSE(set.first_unmatched());
    CHECK(set.step_count() < 50 * count);
  };
  const auto dotted = [](const std::string& number) { return "h." + number + ".w"; };
  const auto bracketed = [](const std::string& number) { return "h[" + number + "].w"; };
  check(dotted, dotted);
  check(bracketed, bracketed);
  check([](const std::string& number) { return "*." + number + ".*"; }, dotted);
}

} // namespace dscheckpoint::testing
