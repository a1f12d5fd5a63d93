// What one rank of a group writes: its own pieces, and its share of the replicated ones.
#pragma once

#include "aio/context.hpp"
#include "dscheckpoint/save.hpp"
#include "format/parts.hpp"

namespace dscheckpoint::checkpoint {

// The tensors and replicas that a rank holds, including those that other ranks write.
struct Holdings {
  struct Replicated {
    format::Claim claim;
    std::uint32_t index; // as in Replica
  };

  std::vector<TensorInfo> tensors; // without pieces or aliases
  std::vector<Replicated> replicas;
};

// Validates `contents`, hashes every replicated piece, and removes from `contents` the parts that
// other holders write. All holders compute the same division without communicating.
Holdings assign_replicas(aio::Context& context, Contents& contents, std::uint32_t group_size);

} // namespace dscheckpoint::checkpoint
