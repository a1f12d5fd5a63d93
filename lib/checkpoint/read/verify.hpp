// Checking every byte of a checkpoint.
#pragma once

#include "dscheckpoint/reader.hpp"
#include "store/manifest.hpp"

#include <set>

namespace dscheckpoint::checkpoint {

// Sees the content of each intact block, on any thread, with its place in its shard's stream.
using BlockWatch =
    std::function<void(std::size_t shard, std::uint64_t offset, std::span<const std::byte>)>;

// Which object a fault is in.
struct Finding {
  enum class Part { shard, parity, manifest_backup };
  Part part;
  std::size_t shard; // its index; 0 for the backup
  bool loses_bytes;  // see the function of that name
};

struct Verification {
  VerifyReport report;           // its statistics stay in the context
  std::vector<Finding> findings; // one for each of the report's faults

  [[nodiscard]] std::set<std::size_t> shards_with_faults(Finding::Part part) const;
};

// Checks the shards with these indexes, and their parity.
Verification verify_shards(aio::Context& context, const store::Stored& stored,
                           const std::vector<std::size_t>& shards, const BlockWatch& watch = {});
Verification verify_stored(aio::Context& context, const store::Stored& stored,
                           const BlockWatch& watch = {});

// Throws unless the object `name` of the checkpoint is the parity of `shard`.
void check_parity_file(aio::Context& context, const store::Stored& stored, const ShardInfo& shard,
                       const std::string& name);

} // namespace dscheckpoint::checkpoint
