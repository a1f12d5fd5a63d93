// Writing one shard to the store: its header, its blocks, its table and its parity.
#pragma once

#include "checkpoint/write/block_plan.hpp"
#include "checkpoint/write/destination.hpp"
#include "checkpoint/write/parity_writer.hpp"
#include "checkpoint/write/sealed_output.hpp"
#include "format/shard.hpp"

namespace dscheckpoint::checkpoint {

// Threads may add blocks concurrently, in any order.
class ShardOutput {
public:
  struct Settings {
    bool raw = false;   // no block will be compressed
    double parity = 0;  // as in SaveOptions
    unsigned depth = 1; // see store::WriteHints
    // Called on any thread when a write fails, with the indexes of the blocks that were lost.
    std::function<void(Fault, const std::vector<std::size_t>&)> on_failure;
    std::shared_ptr<SealedOutput> sealed; // receives a sealed file's blocks; null for a seal
    std::string header_id;                // if empty, the save's ID is used
  };

  // Creates the object, and appends its header.
  ShardOutput(const Destination& destination, const PlannedShard& planned, Settings settings);

  // Appends the padded bytes of the block with this index.
  void add(std::size_t index, format::BlockEntry entry, std::span<const std::byte> stored);
  [[nodiscard]] bool is_sealed() const { return sealed_ != nullptr; }
  [[nodiscard]] bool has_backlog() const { return writer_->has_backlog(); }
  ShardInfo finish(); // call once every block has been added

private:
  [[nodiscard]] std::vector<std::size_t> blocks_lost_by(const Fault& fault);

  store::Transaction& transaction_;
  std::string name_;
  std::optional<SealedPart> part_;
  std::shared_ptr<SealedOutput> sealed_;
  std::mutex mutex_; // guards `table_` and `table_offset_`
  format::BlockTable table_;
  std::uint64_t table_offset_ = UINT64_MAX;
  std::optional<ParityWriter> parity_;
  std::shared_ptr<store::ObjectWriter> writer_;
};

} // namespace dscheckpoint::checkpoint
