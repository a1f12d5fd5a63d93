#include "store/saves.hpp"

#include "aio/system.hpp"
#include "base/text.hpp"
#include "format/checksum.hpp"
#include "format/names.hpp"

namespace dscheckpoint::store {
namespace {

constexpr std::size_t random_digits = 24;

std::string with_check_digits(std::string_view id) {
  const std::string_view random = id.substr(0, random_digits);
  return std::string(random) +
         format::to_hex(format::checksum(bytes_of(random))).substr(random_digits);
}

} // namespace

std::string new_id() {
  Checksum bits;
  aio::fill_random(std::as_writable_bytes(std::span(&bits, 1)));
  return with_check_digits(format::to_hex(bits));
}

bool has_check_digits(std::string_view id) { return id == with_check_digits(id); }

std::map<std::string, SaveFiles> list_saves(aio::Context& context, const Place& directory) {
  std::map<std::string, SaveFiles> saves;
  for (const std::string& name : open(context, directory)->list()) {
    const std::optional<format::OwnFile> own = format::parse_own_name(name);
    if (!own) continue;
    SaveFiles& files = saves[std::string(own->id)];
    switch (own->role) {
    case format::Role::shard: files.shards.push_back(name); break;
    case format::Role::rendezvous: files.boards.push_back(name); break;
    case format::Role::starting: files.starting = true; break;
    case format::Role::pending: files.pending = true; break;
    case format::Role::dead: files.dead = true; break;
    }
  }
  return saves;
}

} // namespace dscheckpoint::store
