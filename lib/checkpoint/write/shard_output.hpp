// One shard on its way to the store: its header, its blocks, its table and its parity.
#pragma once

#include "checkpoint/write/block_plan.hpp"
#include "checkpoint/write/destination.hpp"
#include "checkpoint/write/parity_writer.hpp"
#include "format/shard.hpp"

namespace dscheckpoint::checkpoint {

// Threads may add blocks side by side, in any order.
class ShardOutput {
public:
  struct Settings {
    std::size_t block_bytes = 0;
    bool raw = false;                             // no block will be compressed
    double parity = 0;                            // as in SaveOptions
    std::function<void(const Fault&)> on_failure; // see store::WriteHints
  };

  // Creates the object, and writes what comes before the blocks.
  ShardOutput(const Destination& destination, const PlannedShard& blocks, Settings settings);

  // `padded` are the bytes of the block with this index, in the channel's buffer.
  void add(store::Channel& channel, std::size_t index, const format::BlockEntry& entry,
           std::span<std::byte> padded, store::Channel::Callback written);
  [[nodiscard]] bool has_backlog() const { return writer_->has_backlog(); }
  ShardInfo finish(); // once every block has been written

private:
  std::size_t add_filler(const PlannedShard& blocks, std::size_t block_bytes,
                         store::WriteHints& hints);

  store::Transaction& transaction_;
  std::string name_;
  format::BlockTable table_; // each entry belongs to the thread that adds its block
  std::optional<ParityWriter> parity_;
  std::shared_ptr<store::ObjectWriter> writer_;
};

} // namespace dscheckpoint::checkpoint
