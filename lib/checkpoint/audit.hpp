// Checking every byte of a checkpoint's shards.
#pragma once

#include "checkpoint/directory.hpp"
#include "dscheckpoint/reader.hpp"

namespace dscheckpoint::checkpoint {

// Sees the content of each intact block, on any thread, with its place in its shard's stream.
using BlockWatch =
    std::function<void(std::size_t shard, std::uint64_t offset, std::span<const std::byte>)>;

// Checks the shards with these indexes. The report has no statistics: the context has them.
VerifyReport audit_shards(aio::Context& context, const Stored& stored,
                          const std::vector<std::size_t>& shards, const BlockWatch& watch = {});
VerifyReport audit(aio::Context& context, const Stored& stored, const BlockWatch& watch = {});

} // namespace dscheckpoint::checkpoint
