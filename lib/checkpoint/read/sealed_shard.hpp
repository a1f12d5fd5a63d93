// Presents a sealed file's shard as one object, the form over which its parity is computed: the
// header, the shard's range of the sealed file padded to a whole page, and the table.
#pragma once

#include "store/manifest.hpp"

namespace dscheckpoint::checkpoint {

struct JoinedShard {
  std::shared_ptr<store::Object> object; // bytes missing from the files read as zeros
  std::uint64_t present_bytes = 0;
};

JoinedShard join_sealed_shard(aio::Context& context, const store::Place& directory,
                              const ShardInfo& shard);

// Returns a writer that splits a joined shard. The sealed file's range goes to `file`, unless that
// is null, and the header and table go to `frame`. The writer finishes only `frame`.
std::unique_ptr<store::ObjectWriter>
split_sealed_shard(const SealedPart& part, store::ObjectWriter& frame, store::ObjectWriter* file);

} // namespace dscheckpoint::checkpoint
