// Writing a shard's parity file.
#pragma once

#include "dscheckpoint/aio.hpp"
#include "format/parity.hpp"
#include "store/manifest.hpp"

namespace dscheckpoint::checkpoint {

void check_parity_share(double share); // throws unless valid as SaveOptions::parity

// Returns how much content to put in each shard, at most `limit`. A shard's parity is held in
// memory, which bounds the shard's size. Parity repairs only its own shard, so the sizes are evened
// out to keep the last shard from being much smaller than the rest.
std::uint64_t shard_bytes_with_parity(std::uint64_t total_bytes, std::uint64_t limit,
                                      std::uint64_t block_bytes, double share);

class ParityWriter {
  format::ParityShape shape_;
  aio::Buffer rows_;
  aio::Buffer held_;

public:
  explicit ParityWriter(const format::ParityShape& shape)
      : shape_(shape), rows_(shape.parity_bytes()), held_(format::ParityCoder::held_bytes(shape)),
        coder(shape, rows_.bytes(), held_.bytes()) {}

  // Writes the parity to `out`, finishes `out`, and sets `shard.parity`. All of the shard's bytes
  // must have been added to `coder`.
  void write(store::ObjectWriter& out, ShardInfo& shard);

  format::ParityCoder coder;
};

} // namespace dscheckpoint::checkpoint
