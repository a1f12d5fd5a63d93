#include "app/syntax.hpp"

#include "base/failure.hpp"
#include "dscheckpoint/options.hpp"

#include <charconv>

namespace dscheckpoint::cli {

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

void Syntax::value(std::string name, std::string value_name, std::string help, Take take) {
  options.push_back(
      {std::move(name), std::move(value_name), std::move(help), std::move(take), heading});
}

} // namespace dscheckpoint::cli
