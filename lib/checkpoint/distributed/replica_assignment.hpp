// What one rank of a group writes: its own pieces, and its share of the replicated ones.
#pragma once

#include "aio/context.hpp"
#include "dscheckpoint/save.hpp"
#include "format/notes.hpp"

namespace dscheckpoint::checkpoint {

// What the rank holds, whether or not it writes it.
struct Holdings {
  std::vector<TensorInfo> tensors; // without pieces or aliases
  std::vector<format::Claim> claims;
};

// Refuses bad contents, hashes every replicated piece, and removes from `contents` what other
// holders write. They all come to the same division, with no need to talk.
Holdings assign_replicas(aio::Context& context, Contents& contents, std::uint32_t group_size);

} // namespace dscheckpoint::checkpoint
