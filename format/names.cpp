#include "format/names.hpp"

#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/checksum.hpp"

#include <algorithm>
#include <charconv>

namespace dscheckpoint::format {
namespace {

constexpr std::string_view parity_suffix = ".parity";
constexpr std::string_view sealed_suffix = ".sealed";
constexpr std::string_view spare_suffix = ".spare";
constexpr std::string_view tombstone_suffix = ".tombstone";
constexpr std::string_view hidden_prefix = ".dscheckpoint-";
constexpr std::string_view kept_suffix = ".kept";
constexpr std::string_view step_prefix = "step-";
constexpr std::size_t step_digits = 8;

std::string_view suffix_of(Role role) {
  switch (role) {
  case Role::shard: return ".shard";
  case Role::starting: return ".tmp";
  case Role::pending: return ".pending";
  case Role::dead: return ".dead";
  case Role::rendezvous: return ".meeting";
  }
  return {};
}

// The N of "ID-N" and the suffix.
std::optional<std::uint64_t> number_before(std::string_view suffix, std::string_view name) {
  if (name.size() <= id_digits + 1 + suffix.size() || name[id_digits] != '-' ||
      !name.ends_with(suffix) || !from_hex(name.substr(0, id_digits))) {
    return std::nullopt;
  }
  const char* end = name.data() + name.size() - suffix.size();
  std::uint64_t number = 0;
  const auto parsed = std::from_chars(name.data() + id_digits + 1, end, number);
  return parsed.ec == std::errc() && parsed.ptr == end ? std::optional(number) : std::nullopt;
}

} // namespace

std::string shard_name(std::string_view id, std::uint64_t number) {
  return text("{}-{:05}{}", id, number, suffix_of(Role::shard));
}

std::string parity_name(std::string_view shard_name) {
  return text("{}{}", shard_name.substr(0, shard_name.rfind('.')), parity_suffix);
}

std::string sealed_name(std::string_view first_shard_name) {
  return text("{}{}", first_shard_name.substr(0, first_shard_name.rfind('.')), sealed_suffix);
}

std::string backup_name(std::string_view id) { return text("{}{}", id, spare_suffix); }

std::string rendezvous_name(std::string_view job_id, std::uint64_t serial) {
  return text("{}-{}{}", job_id, serial, suffix_of(Role::rendezvous));
}

std::string marker_name(std::string_view id, Role role) {
  return text("{}{}", id, suffix_of(role));
}

std::optional<OwnFile> parse_own_name(std::string_view name) {
  const std::string_view id = name.substr(0, id_digits);
  if (!from_hex(id)) return std::nullopt;
  const std::string_view suffix = name.substr(id_digits);
  for (const Role role : {Role::starting, Role::pending, Role::dead}) {
    if (suffix == suffix_of(role)) return OwnFile{id, role};
  }
  if (rendezvous_serial(name)) return OwnFile{id, Role::rendezvous};
  const bool is_data = shard_number(name) || number_before(parity_suffix, name) ||
                       number_before(sealed_suffix, name) || suffix == spare_suffix;
  return is_data ? std::optional(OwnFile{id, Role::shard}) : std::nullopt;
}

std::optional<std::uint64_t> shard_number(std::string_view name) {
  return number_before(suffix_of(Role::shard), name);
}

std::uint32_t saving_rank(std::string_view name, std::uint32_t group_size) {
  const std::string shard = std::string(name.substr(0, name.rfind('.'))) + ".shard";
  return static_cast<std::uint32_t>(shard_number(shard).value_or(0) % group_size);
}

std::optional<std::uint64_t> rendezvous_serial(std::string_view name) {
  return number_before(suffix_of(Role::rendezvous), name);
}

std::string kept_name(std::string_view name, unsigned number) {
  // File systems limit a name to 255 bytes. The cut must not split a UTF-8 character.
  std::size_t size = std::min<std::size_t>(name.size(), 200);
  while (size > 0 && size < name.size() &&
         (static_cast<unsigned char>(name[size]) & 0xC0U) == 0x80U)
    --size;
  return text("{}{}-{}{}", hidden_prefix, number, name.substr(0, size), kept_suffix);
}

bool is_kept_name(std::string_view name) {
  return name.starts_with(hidden_prefix) && name.ends_with(kept_suffix);
}

bool is_unfinished_name(std::string_view name) {
  if (!name.starts_with(hidden_prefix)) return false;
  name.remove_prefix(hidden_prefix.size());
  return name.starts_with("draft-") || from_hex(name.substr(0, id_digits));
}

bool is_bookkeeping_name(std::string_view name) {
  return name.starts_with(hidden_prefix) || name.ends_with(seal_suffix) ||
         parse_tombstone_name(name) || rendezvous_serial(name) ||
         (name.starts_with(run_mark_prefix) && from_hex(name.substr(run_mark_prefix.size())));
}

std::string step_name(std::uint64_t step) {
  return text("{}{:0{}}", step_prefix, step, step_digits);
}

std::optional<std::uint64_t> parse_step_name(std::string_view name) {
  if (!name.starts_with(step_prefix)) return std::nullopt;
  name.remove_prefix(step_prefix.size());
  if (name.size() < step_digits || (name.size() > step_digits && name[0] == '0'))
    return std::nullopt;
  std::uint64_t step = 0;
  const char* end = name.data() + name.size();
  const auto parsed = std::from_chars(name.data(), end, step);
  return parsed.ec == std::errc() && parsed.ptr == end ? std::optional(step) : std::nullopt;
}

std::string tombstone_name(const Tombstone& tombstone) {
  return text("{}-{}{}", tombstone.id, tombstone.step, tombstone_suffix);
}

std::optional<Tombstone> parse_tombstone_name(std::string_view name) {
  const std::optional<std::uint64_t> step = number_before(tombstone_suffix, name);
  if (!step) return std::nullopt;
  return Tombstone{std::string(name.substr(0, id_digits)), *step};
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

void check_sealed_path(std::string_view path) {
  std::string first(path.substr(0, path.find('/')));
  for (char& letter : first) { // some file systems ignore case
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  if (first == manifest_name || parse_own_name(first)) {
    refuse("a sealed file cannot be called {}, as the checkpoint needs that name", quote(path));
  }
}

} // namespace dscheckpoint::format
