// Checking every byte of a checkpoint's shards.
#pragma once

#include "checkpoint/read/stored.hpp"
#include "dscheckpoint/reader.hpp"

#include <set>

namespace dscheckpoint::checkpoint {

// Sees the content of each intact block, on any thread, with its place in its shard's stream.
using BlockWatch =
    std::function<void(std::size_t shard, std::uint64_t offset, std::span<const std::byte>)>;

// Checks the shards with these indexes, and their parity. The statistics stay in the context.
VerifyReport verify_shards(aio::Context& context, const Stored& stored,
                           const std::vector<std::size_t>& shards, const BlockWatch& watch = {});
VerifyReport verify_stored(aio::Context& context, const Stored& stored,
                           const BlockWatch& watch = {});
// As dscheckpoint::verify(), but it throws if there is no manifest to go by, not even a spare. The
// manifest that `make_watch` is given lasts until it returns.
VerifyReport verify_in(aio::Context& context, const aio::Path& directory,
                       const std::function<BlockWatch(const Manifest&)>& make_watch = {});

// Throws unless the file `name` in the checkpoint's directory is the parity of `shard`.
void check_parity_file(aio::Context& context, const Stored& stored, const ShardInfo& shard,
                       const std::string& name);

std::set<std::string> names_at_fault(const std::vector<Fault>& faults); // of files, with no folder

} // namespace dscheckpoint::checkpoint
