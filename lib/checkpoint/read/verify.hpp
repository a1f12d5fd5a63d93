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
  enum class Part { shard, parity, manifest_backup, small_file };
  Part part;
  std::size_t shard; // its index, or that of a small file in the manifest's files
  bool loses_bytes;  // see the function of that name
};

struct Verification {
  VerifyReport report;             // its statistics stay in the context
  std::vector<Finding> findings;   // one for each of the report's faults
  std::vector<std::size_t> shards; // those that were checked

  [[nodiscard]] std::set<std::size_t> shards_with_faults(Finding::Part part) const;
};

// The name of the object or, for a sealed file and its shards, the file's path.
std::string name_of(const Manifest& manifest, const Finding& finding);

// Checks the shards with these indexes, and their parity.
Verification verify_shards(aio::Context& context, const store::Stored& stored,
                           const std::vector<std::size_t>& shards, const BlockWatch& watch = {});
// Checks everything, except the entries that a seal does not answer for (see store::SealScope).
Verification verify_stored(aio::Context& context, const store::Stored& stored,
                           const BlockWatch& watch = {});

// Checks the sealed files whose paths are `wanted`, if the seal or the checkpoint answers for them.
Verification verify_sealed_files(aio::Context& context, const store::Stored& stored,
                                 const std::function<bool(const std::string& path)>& wanted);

// Throws unless the object `name` of the checkpoint is the parity of `shard`.
void check_parity_file(aio::Context& context, const store::Stored& stored, const ShardInfo& shard,
                       const std::string& name);

} // namespace dscheckpoint::checkpoint
