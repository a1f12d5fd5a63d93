// The asynchronous pipeline through which all bulk reads go, of shards and of other programs'
// files.
//
// A pass reads a list of inputs. Each worker keeps several reads in
// flight on a channel of its own, and checks, decodes and delivers the bytes of each read itself,
// so that they stay in one core's cache. The inputs are read roughly in their order, and only a few
// are open at a time.
#pragma once

#include "aio/worker_group.hpp"
#include "format/shard.hpp"
#include "store/store.hpp"

namespace dscheckpoint::checkpoint {

// Checks and decodes blocks for one worker.
class BlockChecker {
public:
  // Returns the block's checked content. `destination` must be empty or have the content's size, in
  // whole pages. An encoded block is decoded into it, or if it is empty into a page-aligned buffer,
  // which can be pinned for a GPU copy and is valid until the next call.
  std::span<const std::byte> open(const format::BlockEntry& block,
                                  std::span<const std::byte> stored,
                                  std::span<std::byte> destination);

  explicit BlockChecker(aio::BufferPool* pool) : pool_(pool) {}

private:
  format::BlockOpener opener_;
  aio::BufferPool* pool_;
  std::optional<aio::BufferPool::Loan> room_;
};

// One shard or file of a pass, with the list of reads that it needs. It lives until its last read
// has been handled.
class Input {
public:
  struct Read {
    std::shared_ptr<store::Object> object;
    std::uint64_t offset;
    std::size_t size_bytes;
  };

  virtual ~Input() = default;
  // Returns the memory that read `index` is to fill, or nothing if it needs a buffer.
  virtual std::span<std::byte> destination(std::size_t /*index*/) { return {}; }
  // Handles read `index`, on any worker. If destination() gave no memory, `outcome.bytes` lies in a
  // buffer that may be accessed up to the next page boundary.
  virtual void take(std::size_t index, const store::Channel::Outcome& outcome,
                    BlockChecker& checker) = 0;

  std::vector<Read> reads;
  std::size_t content_bytes = 0; // the size of the largest block, when it is decoded
};

struct Pass {
  std::size_t input_count = 0;
  // Opens an input, on any thread. It may return null, for an input with nothing to read.
  std::function<std::shared_ptr<Input>(std::size_t index)> open;
  // An upper estimate of the number of reads in all inputs but the first. It decides how many
  // workers and buffers the pass gets.
  std::uint64_t later_read_count = 0;
};

// Returns when every read has been handled or `group` has stopped, and throws the group's faults.
// `store` makes the channels for all inputs, so those must be all local or all in buckets of one
// driver.
void run_pass(aio::Context& context, store::Store& store, aio::WorkerGroup& group,
              const Pass& pass);

} // namespace dscheckpoint::checkpoint
