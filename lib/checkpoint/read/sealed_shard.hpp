// A sealed file's shard as if it were one object, which is how its parity sees it: the header, the
// file's part padded to a whole page, and the table.
#pragma once

#include "store/manifest.hpp"

namespace dscheckpoint::checkpoint {

struct JoinedShard {
  std::shared_ptr<store::Object> object; // what its files lack reads as zeros
  std::uint64_t present_bytes = 0;
};

JoinedShard join_sealed_shard(aio::Context& context, const aio::Path& directory,
                              const ShardInfo& shard);

// Takes such an object, and sends the part to `file`, unless that is null, and the rest to `frame`.
// It finishes `frame`.
std::unique_ptr<store::ObjectWriter>
split_sealed_shard(const SealedPart& part, store::ObjectWriter& frame, store::ObjectWriter* file);

} // namespace dscheckpoint::checkpoint
