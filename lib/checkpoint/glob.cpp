#include "base/text.hpp"
#include "dscheckpoint/reader.hpp"

namespace dscheckpoint {
namespace {

char32_t take_character(std::string_view& rest) {
  char32_t character = 0;
  const std::size_t length = decode_utf8(rest, character);
  rest.remove_prefix(length == 0 ? 1 : length);
  return character;
}

// Takes one element other than `*` off `pattern`, and says whether it matches `character`.
bool take_element(std::string_view& pattern, char32_t character) {
  const bool negated = pattern.starts_with("[!") || pattern.starts_with("[^");
  const std::size_t first = negated ? 2 : 1;
  const std::size_t close = pattern.starts_with('[') ? pattern.find(']', first + 1) : pattern.npos;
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
  // Where to go on if the last `*` has to swallow one more character.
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

} // namespace dscheckpoint
