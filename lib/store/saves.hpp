// The IDs of saves, and the names that their objects have in every store.
#pragma once

#include "store/registry.hpp"

#include <map>

namespace dscheckpoint::store {

// A new save's ID. Its last eight digits are a checksum of the others, so that even a file that a
// kill left empty can be told from one that another program named with 32 random digits.
std::string new_id();
bool has_check_digits(std::string_view id);

// The objects with the names that one save gives. A name alone does not show that the save wrote
// it.
struct SaveFiles {
  std::vector<std::string> shards;
  std::vector<std::string> boards; // only where the id is a job's
  bool starting = false;
  bool pending = false;
  bool dead = false;

  [[nodiscard]] bool has_marker() const { return starting || pending || dead; }
  bool operator==(const SaveFiles&) const = default;
};

std::map<std::string, SaveFiles> list_saves(aio::Context& context, const Place& directory);

} // namespace dscheckpoint::store
