// Checking every byte of a checkpoint.
#pragma once

#include "dscheckpoint/reader.hpp"
#include "store/manifest.hpp"

#include <set>

namespace dscheckpoint::checkpoint {

// Called on any thread with each intact block's content and its offset in the shard's stream.
using BlockWatch =
    std::function<void(std::size_t shard, std::uint64_t offset, std::span<const std::byte>)>;

// Which object a fault is in.
struct Finding {
  enum class Part { shard, parity, manifest_backup, small_file };
  Part part;
  std::size_t shard; // the shard's index, or for a small file its index in the manifest's files
  bool loses_bytes;  // see loses_bytes() in shard_reader.hpp
};

struct Verification {
  VerifyReport report;             // without statistics, which stay in the context
  std::vector<Finding> findings;   // one for each of the report's faults
  std::vector<std::size_t> shards; // the indexes of the shards that were checked

  [[nodiscard]] std::set<std::size_t> shards_with_faults(Finding::Part part) const;
};

// Returns the name of the damaged object or, for a sealed file and its shards, the file's path.
std::string name_of(const Manifest& manifest, const Finding& finding);

// Checks the shards with these indexes, and their parity.
Verification verify_shards(aio::Context& context, const store::Stored& stored,
                           const std::vector<std::size_t>& shards, const BlockWatch& watch = {});
// Checks everything, except the entries that are outside a seal's scope (see store::SealScope).
Verification verify_stored(aio::Context& context, const store::Stored& stored,
                           const BlockWatch& watch = {});

// Checks the sealed files that `wanted` accepts, if they are in the seal's or checkpoint's scope.
Verification verify_sealed_files(aio::Context& context, const store::Stored& stored,
                                 const std::function<bool(const std::string& path)>& wanted);

// Throws unless the object `name` of the checkpoint is the parity of `shard`.
void check_parity_file(aio::Context& context, const store::Stored& stored, const ShardInfo& shard,
                       const std::string& name);

} // namespace dscheckpoint::checkpoint
