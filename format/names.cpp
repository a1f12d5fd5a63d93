#include "format/names.hpp"

#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/checksum.hpp"

#include <algorithm>

namespace dscheckpoint::format {
namespace {

constexpr std::size_t id_digits = 32;

std::string_view suffix_of(Role role) {
  switch (role) {
  case Role::shard: return ".shard";
  case Role::starting: return ".tmp";
  case Role::pending: return ".pending";
  case Role::dead: return ".dead";
  }
  return {};
}

} // namespace

std::string shard_name(std::string_view id, std::uint64_t number) {
  return text("{}-{:05}{}", id, number, suffix_of(Role::shard));
}

std::string marker_name(std::string_view id, Role role) {
  return text("{}{}", id, suffix_of(role));
}

std::optional<OwnFile> parse_own_name(std::string_view name) {
  const std::string_view id = name.substr(0, id_digits);
  if (!from_hex(id)) return std::nullopt;
  name.remove_prefix(id_digits);
  for (const Role role : {Role::starting, Role::pending, Role::dead}) {
    if (name == suffix_of(role)) return OwnFile{id, role};
  }
  const std::size_t digits_end = name.find_first_not_of("0123456789", 1);
  const bool is_shard = name.starts_with('-') && digits_end > 1 && digits_end <= 21 &&
                        name.substr(digits_end) == suffix_of(Role::shard);
  return is_shard ? std::optional(OwnFile{id, Role::shard}) : std::nullopt;
}

void check_stored_path(std::string_view path) {
  check_limit("the length of a stored path", path.size(), limits::max_name_bytes);
  if (!is_utf8(path)) refuse("the path {} is not UTF-8; rename it", quote(path));
  for (std::size_t start = 0; start <= path.size();) {
    const std::size_t end = std::min(path.find('/', start), path.size());
    const std::string_view part = path.substr(start, end - start);
    if (part.empty() || part == "." || part == ".." || part.find('\0') != std::string_view::npos) {
      refuse("the path {} is not a plain relative path", quote(path));
    }
    start = end + 1;
  }
}

} // namespace dscheckpoint::format
