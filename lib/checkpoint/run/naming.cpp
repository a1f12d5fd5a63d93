#include "checkpoint/run/naming.hpp"

#include "base/text.hpp"
#include "format/names.hpp"

#include <charconv>

namespace dscheckpoint::checkpoint {

std::string Naming::name_of(std::uint64_t step) const {
  return is_frameworks() ? text("{}{}", prefix, step) : format::step_name(step);
}

std::optional<std::uint64_t> Naming::parse(std::string_view name) const {
  if (!name.starts_with(prefix)) return std::nullopt;
  std::uint64_t step = 0;
  std::from_chars(name.data() + prefix.size(), name.data() + name.size(), step);
  return name == name_of(step) ? std::optional(step) : std::nullopt;
}

} // namespace dscheckpoint::checkpoint
