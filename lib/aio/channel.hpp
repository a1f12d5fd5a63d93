// One worker's queue and buffers.
#pragma once

#include "aio/file.hpp"
#include "dscheckpoint/aio.hpp"

#include <deque>
#include <functional>

namespace dscheckpoint::aio {

// Belongs to one thread. Its destructor waits for the OS and runs no callback.
class Channel {
public:
  // Runs inside a later call on this channel, when the transfer is whole or has failed.
  using Callback = std::function<void(const Transfer&)>;

  Channel(Context& context, unsigned depth, std::size_t buffer_bytes);

  // Waits for room in the queue and returns the buffer that the next start() owns.
  std::span<std::byte> acquire();
  // `bytes` lies in the buffer just acquired, or in memory that outlives the transfer.
  void start(std::shared_ptr<File> file, Direction direction, std::uint64_t offset,
             std::span<std::byte> bytes, Callback callback);

  void wait_one(); // handles one transfer; there must be one in flight
  void drain();
  // Waits until a transfer on one more file would keep only a few files open.
  void limit_open_files();

  [[nodiscard]] std::size_t in_flight() const { return slots_.size() - free_.size(); }
  [[nodiscard]] std::size_t depth() const { return slots_.size(); }

private:
  struct Slot {
    std::shared_ptr<File> file;
    std::optional<Transfer> transfer;
    Callback callback;
  };

  void push(std::uint32_t tag);
  void submit();
  void reap();
  void finish_one();

  Context& context_;
  std::size_t buffer_bytes_;
  BufferPool::Loan memory_;
  std::vector<Slot> slots_;
  std::vector<std::uint32_t> free_; // a stack, so the buffer that is warm in the cache goes first
  std::deque<std::uint32_t> over_;  // transfers whose callbacks have not run yet
  std::vector<Completion> completions_;
  std::size_t unsubmitted_ = 0;
  std::size_t unsubmitted_bytes_ = 0;
  std::unique_ptr<Queue> queue_; // last: it must stop before the buffers and files go
};

} // namespace dscheckpoint::aio
