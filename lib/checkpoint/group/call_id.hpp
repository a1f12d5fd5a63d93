// Identifies one collective call, so that each rank joins the same call as the others.
#pragma once

#include "dscheckpoint/group.hpp"
#include "store/note_board.hpp"

namespace dscheckpoint::checkpoint {

// Calls are matched by counting, and each topic has a count of its own. So the calls of one topic
// may be made on another thread than those of the next, in any order between the two.
enum class Topic : std::uint32_t {
  path = 0,     // saves and resumes, which are counted for each path
  exchange = 1, // Group::gather() and Group::broadcast(). Higher numbers are free for other uses.
};

struct CallId : store::Call {
  enum class Turn { take, peek }; // `peek` names the next call without counting it

  // `group` may be null, for a process alone. With several ranks, the path is made absolute.
  CallId(Group* group, aio::Path path, Topic topic = Topic::path, Turn turn = Turn::take);

  [[nodiscard]] bool is_alone() const { return size == 1; }

  store::Place directory;
  std::shared_ptr<KeyValueStore> key_value_store; // null if the ranks communicate in `directory`
  std::string key_prefix;
  // What the error advises if a rank does not come.
  std::string absence_advice =
      "Every rank must make this call, with the same path on a shared file system or in a bucket";
};

} // namespace dscheckpoint::checkpoint
