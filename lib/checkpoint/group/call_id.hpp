// Identifies one collective call, so that each rank joins the same call as the others.
#pragma once

#include "dscheckpoint/group.hpp"
#include "store/note_board.hpp"

namespace dscheckpoint::checkpoint {

// Calls are matched by counting, and each topic has a count of its own. So only the calls within
// one topic need the same order on every rank, and two topics may be used from different threads.
// The Python package takes further topics from the numbers above these.
enum class Topic : std::uint32_t {
  path = 0,     // saves and resumes, which are counted for each path
  exchange = 1, // Group::gather() and Group::broadcast()
  farewell = 2, // one for each Manager, counted for each run
};

// Where the ranks meet for one call.
struct Venue {
  store::Place directory;
  std::uint64_t serial = 0;
  std::string key_prefix;
};

struct CallId : store::Call {
  enum class Turn { take, peek }; // `peek` names the next call without counting it

  // `group` may be null, for a process alone. With several ranks, the path is made absolute.
  CallId(Group* group, aio::Path path, Topic topic = Topic::path, Turn turn = Turn::take);

  [[nodiscard]] bool is_alone() const { return size == 1; }
  [[nodiscard]] Venue venue() const { return {directory, serial, key_prefix}; }
  [[nodiscard]] CallId at(const Venue& venue) const; // this call moved there, without a farewell
  // Makes it the call that `number`, which is random, stands for. It is outside every count.
  void name_by(std::uint64_t number);

  store::Place directory;
  std::shared_ptr<KeyValueStore> key_value_store; // null if the ranks communicate in `directory`
  std::string key_prefix;
  // The venue at which a rank announces that it has left the run (Manager::withdraw). No call is
  // ever made there. A rank that waits in this call looks there now and then, and fails with the
  // reason that it finds.
  std::optional<Venue> farewell;
  // What the error advises if a rank does not come.
  std::string absence_advice =
      "Every rank must make this call, with the same path on a shared file system or in a bucket";
};

} // namespace dscheckpoint::checkpoint
