// Writing a shard's parity file.
#pragma once

#include "dscheckpoint/aio.hpp"
#include "format/parity.hpp"
#include "store/manifest.hpp"

namespace dscheckpoint::checkpoint {

void check_parity_share(double share); // as in SaveOptions

// The content for each shard, at most `limit`. A shard's parity is held in memory, which bounds
// it, and it only mends that shard, so the last one must not be much smaller than the rest.
std::uint64_t shard_bytes_with_parity(std::uint64_t total_bytes, std::uint64_t limit,
                                      std::uint64_t block_bytes, double share);

class ParityWriter {
  format::ParityShape shape_;
  aio::Buffer rows_;

public:
  explicit ParityWriter(const format::ParityShape& shape)
      : shape_(shape), rows_(shape.parity_bytes()), coder(shape, rows_.bytes()) {}

  // With all of `shard` added to the coder: writes and finishes `out`, and sets `shard.parity`.
  void write(store::ObjectWriter& out, ShardInfo& shard) const;

  format::ParityCoder coder;
};

} // namespace dscheckpoint::checkpoint
