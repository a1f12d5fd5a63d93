#include "app/syntax.hpp"

#include "base/failure.hpp"
#include "dscheckpoint/options.hpp"

#include <algorithm>
#include <charconv>
#include <numeric>
#include <utility>

namespace dscheckpoint::cli {
namespace {

std::size_t edit_distance(std::string_view one, std::string_view other) {
  std::vector<std::size_t> row(other.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : one) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == other[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

} // namespace

std::string suggestion(std::string_view typed, const std::vector<std::string_view>& choices) {
  std::string_view best;
  std::size_t least = 3;
  for (const std::string_view choice : choices) {
    const bool starts_it = typed.size() > 3 && choice.starts_with(typed);
    const std::size_t distance = starts_it ? 1 : edit_distance(typed, choice);
    if (distance < least && distance < choice.size())
      std::tie(best, least) = std::pair(choice, distance);
  }
  return best.empty() ? "" : text("; did you mean '{}'?", best);
}

void Syntax::operand_list(std::string names, std::size_t fewest, std::size_t most) {
  operands = std::move(names);
  fewest_operands = fewest;
  most_operands = most;
}

void Syntax::flag(std::string name, std::string help, bool& target, bool value) {
  this->value(std::move(name), "", std::move(help),
              [&target, value](const std::string&) { target = value; });
}

void Syntax::count(std::string name, std::string help, unsigned& target) {
  value(std::move(name), "N", std::move(help), [&target](const std::string& spelling) {
    const char* end = spelling.data() + spelling.size();
    const auto parsed = std::from_chars(spelling.data(), end, target);
    if (parsed.ec == std::errc::result_out_of_range) refuse("{} is too large", quote(spelling));
    if (parsed.ec != std::errc() || parsed.ptr != end) {
      refuse("{} is not a count; write it like 8", quote(spelling));
    }
  });
}

void Syntax::size(std::string name, std::string help, std::uint64_t& target) {
  value(std::move(name), "SIZE", std::move(help),
        [&target](const std::string& spelling) { target = parse_size(spelling); });
}

void Syntax::share(std::string name, std::string help, std::function<void(double)> take) {
  value(std::move(name), "PERCENT", std::move(help),
        [take = std::move(take)](const std::string& spelling) {
          double percent = 0;
          const char* end = spelling.data() + spelling.size();
          const auto parsed = parse_real(spelling, percent);
          if (parsed.ec != std::errc() || std::string_view(parsed.ptr, end) != "%") {
            refuse("{} is not a percentage such as 2%", quote(spelling));
          }
          take(percent / 100);
        });
}

void Syntax::value(std::string name, std::string value_name, std::string help, Take take) {
  options.push_back(
      {std::move(name), std::move(value_name), std::move(help), std::move(take), heading});
}

} // namespace dscheckpoint::cli
