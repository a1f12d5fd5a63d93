// A sealed file on its way to the store.
#pragma once

#include "store/transaction.hpp"

#include <condition_variable>

namespace dscheckpoint::checkpoint {

// The shards that cover the file share one. Threads may add blocks side by side.
class SealedOutput {
public:
  SealedOutput(aio::Context& context, store::Transaction& transaction, std::string name,
               std::uint64_t size_bytes, store::WriteHints hints);

  [[nodiscard]] const std::string& name() const { return name_; }
  // Waits until all bytes before `offset` have their places, so the blocks must be taken in order.
  void add(std::uint64_t offset, std::span<const std::byte> bytes);
  void finish_part(std::uint64_t size_bytes); // the last one makes the file durable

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
