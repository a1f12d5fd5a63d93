// Writing a damaged shard, or its parity, anew from the pages that are sound.
#pragma once

#include "checkpoint/repair/damage_scan.hpp"

namespace dscheckpoint::checkpoint {

// Either writer may be null. Those that are not are finished. The scan must have found enough.
// Returns the bytes that were worked out from the parity.
std::uint64_t rebuild_shard(aio::Context& context, DamageScan& scan, ShardInfo shard,
                            store::ObjectWriter* content, store::ObjectWriter* parity);

} // namespace dscheckpoint::checkpoint
