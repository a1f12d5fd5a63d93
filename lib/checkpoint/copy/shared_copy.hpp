// A copy in which each rank of a group transfers the shards that it has saved.
//
// Rank 0 begins the copy, and offers it to the other ranks in a call of the group. It then
// transfers its own shards, and afterwards those of any rank that has reported a failure. Only it
// commits.
#pragma once

#include "checkpoint/group/call_id.hpp"
#include "store/manifest.hpp"

#include <set>

namespace dscheckpoint::checkpoint {

// The copy that rank 0 has begun.
struct CopyOffer {
  const store::Stored& source;
  const store::Place& directory; // it has the source's name
  std::string id;
  bool verify;
};

// For rank 0. It runs `own_share` while the others work, and returns the other ranks whose objects
// are then in place. Throws if a rank is absent or dead. The copy must then be given up, since that
// rank may still write.
std::set<std::uint32_t> lead_shared_copy(aio::Context& context, const CallId& call,
                                         const CopyOffer& offer,
                                         const std::function<void()>& own_share);

// For the other ranks. The source lies in the folder `from`, and the copy gets its name in `to`.
void follow_shared_copy(aio::Context& context, const CallId& call, const store::Place& from,
                        const store::Place& to);

} // namespace dscheckpoint::checkpoint
