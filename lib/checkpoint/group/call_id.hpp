// Identifies one collective call: the n-th that a group makes for a path, or a lone process's call.
#pragma once

#include "dscheckpoint/group.hpp"
#include "store/note_board.hpp"

namespace dscheckpoint::checkpoint {

struct CallId : store::Call {
  // Counts a new call in `group`, which may be null. With several ranks, the path is made absolute.
  CallId(Group* group, aio::Path path);

  [[nodiscard]] bool is_alone() const { return size == 1; }

  aio::Path directory;
  std::shared_ptr<KeyValueStore> key_value_store; // null if the ranks communicate in `directory`
  std::string key_prefix;
};

} // namespace dscheckpoint::checkpoint
