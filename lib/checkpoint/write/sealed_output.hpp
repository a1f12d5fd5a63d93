// Writing a sealed file to the store.
#pragma once

#include "store/transaction.hpp"

#include <condition_variable>

namespace dscheckpoint::checkpoint {

// All shards that cover the file share one SealedOutput. Threads may add blocks concurrently.
class SealedOutput {
public:
  SealedOutput(aio::Context& context, store::Transaction& transaction, std::string name,
               std::uint64_t size_bytes, store::WriteHints hints);

  [[nodiscard]] const std::string& name() const { return name_; }
  // Appends `bytes` at `offset`. Waits until all earlier bytes have been added, so workers must
  // claim the blocks in file order.
  void add(std::uint64_t offset, std::span<const std::byte> bytes);
  // Records that one shard's part is complete. The call for the last part makes the file durable.
  void finish_part(std::uint64_t size_bytes);

private:
  aio::Context& context_;
  std::string name_;
  std::shared_ptr<store::ObjectWriter> writer_;
  std::atomic<std::uint64_t> unfinished_bytes_;
  std::mutex mutex_;
  std::condition_variable placed_;
  std::uint64_t placed_bytes_ = 0;
};

} // namespace dscheckpoint::checkpoint
