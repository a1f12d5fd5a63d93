// A marker is the object ID.pending, which shows a save that has not ended. The save, and any
// process that would clear the save away, change the marker only by conditional writes. So either
// the save commits or it is cleared away, and never both.
#pragma once

#include "store/bucket/folder.hpp"

namespace dscheckpoint::store::bucket {

struct Marker {
  enum class State { running, committing, dead };

  State state = State::dead;
  std::chrono::milliseconds lease{};
  std::string replaces;     // when committing: the ETag that the commit expects, or empty for none
  bool moves_files = false; // see publishing.hpp
  std::vector<std::string> paths = {}; // of a deletion: where its checkpoint's sealed files lie

  std::string etag = {};
  std::chrono::seconds age{};

  // The age decides only when a clean-up is attempted. Safety comes from the conditional writes.
  [[nodiscard]] bool is_alive() const { return state != State::dead && age <= lease; }
  // A dead marker counts if it has paths, as the process that has marked it dead removes those.
  [[nodiscard]] bool may_move_files() const {
    return moves_files && age <= lease && (state != State::dead || !paths.empty());
  }
  [[nodiscard]] std::string encode() const; // never the same twice, so that the ETag changes
};

std::string marker_of(std::string_view id);
std::optional<Marker> read_marker(const Folder& folder, const std::string& id); // if it is ours
// Returns false if the marker is dead or gone.
bool update_marker(const Folder& folder, const std::string& id, const Marker& marker);

} // namespace dscheckpoint::store::bucket
