// The rounds in which a group agrees on what it will write, before any rank writes.
//
// Rank 0 first asks for the states, and for two sums: one identifies the layout, which is all the
// ranks' tensors and pieces, and the other is zero if all replicas are equal. It asks for the
// layout itself only if this process has not planned it lately, and for the checksum of each
// replica only if the second sum is not zero or replicated pieces overlap. The answers are merged
// on their way up the group's tree.
#pragma once

#include "checkpoint/group/coordinator.hpp"
#include "checkpoint/save/replica_assignment.hpp"

namespace dscheckpoint::checkpoint {

// What one rank brings to the planning. It is all borrowed.
struct Intent {
  const CallId& call;
  const Manifest& manifest; // of the rank's share, with pieces and without extents
  const Holdings& holdings;
  format::ManifestSize size; // of the entries of its files and shards
};

struct Plan {
  // The metadata, folders, state and tensors of the checkpoint, and its tilings if it is indexed.
  Manifest manifest;
  bool has_twins = false; // see format::PartMerger::finish()

  [[nodiscard]] bool is_indexed() const { return !manifest.index.tilings.empty(); }
};

// For rank 0. Throws ErrorKind::usage if the ranks disagree, if their pieces do not tile a tensor,
// or if the manifest would be over a limit.
Plan lead_planning(Coordinator& coordinator, const Intent& intent,
                   std::uint64_t most_listed_pieces);
// For the other ranks. Returns when rank 0 has no more questions.
void follow_planning(Coordinator& coordinator, const Intent& intent);

} // namespace dscheckpoint::checkpoint
