// Shards as inputs of the read pipeline: opens them, and checks and decodes their blocks.
#pragma once

#include "format/shard.hpp"
#include "store/manifest.hpp"

#include <functional>

namespace dscheckpoint::checkpoint {

// What to do with one shard.
class ShardJob {
public:
  virtual ~ShardJob() = default;
  // Whether the job reads a large part of the shard as whole tensors, which other ranks probably
  // read too. Slices do not count, as they differ from rank to rank.
  [[nodiscard]] virtual bool takes_much_of(std::uint64_t /*size_bytes*/) const { return false; }
  // Called once, with the shard's checked table. Returns the indexes of the blocks to read.
  virtual std::vector<std::size_t> choose(const format::BlockTable& table) = 0;
  // Returns memory of the content's size in which the block at `position` may be produced before it
  // has been checked, or nothing. If it is used, take() gets that same memory.
  virtual std::span<std::byte> lend(std::size_t /*position*/, const format::BlockEntry& /*block*/) {
    return {};
  }
  // Receives, on any thread, the checked content of the block at `position` in the list that
  // choose() returned. Returns the number of bytes to count as progress.
  virtual std::uint64_t take(std::size_t position, const format::BlockEntry& block,
                             std::span<const std::byte> content) = 0;
};

struct ReadPlan {
  std::vector<std::pair<std::size_t, ShardJob*>> jobs; // each with its shard's index
  std::string_view phase;
  std::uint64_t total_bytes = 0;
  // A verification also checks headers, never reads from the page cache, and goes on after a fault.
  bool verifying = false;
  // Whether faults also name the tensors of a PieceIndex, which may take a further read.
  bool names_indexed = true;
};

struct ShardFault {
  std::size_t shard; // the index in the manifest's shards
  Fault fault;
  bool loses_bytes;
};

// Whether the error shows that stored bytes are wrong or unreadable. A permission error, for
// example, does not: the bytes may be intact.
bool loses_bytes(const Error& error);

// Runs the plan's jobs. With `plan.verifying`, returns all faults in file order. Otherwise the
// first fault stops the work and is thrown. Each fault names the tensors and files that it affects.
std::vector<ShardFault> read_shards(aio::Context& context, const store::Stored& stored,
                                    const ReadPlan& plan);

Fault damage_in(const aio::Path& path, std::string cause);
// Throws ErrorKind::incomplete if the checkpoint has been replaced or deleted since it was opened.
// Call it before reporting a missing file as damage.
void check_not_replaced(aio::Context& context, const store::Stored& stored);

// Opens a shard or a parity file for bulk reads, and checks that it has the recorded size.
std::shared_ptr<store::Object> open_recorded(aio::Context& context, const store::Stored& stored,
                                             const std::string& name, std::uint64_t size_bytes,
                                             store::ReadHints hints);
std::shared_ptr<store::Object> open_recorded_sealed(aio::Context& context,
                                                    const store::Stored& stored,
                                                    const SealedPart& part, store::ReadHints hints);

// Opens one shard and returns its checked table.
format::BlockTable read_table(aio::Context& context, const store::Stored& stored,
                              std::size_t shard);

} // namespace dscheckpoint::checkpoint
