// Reads a list of tensors in batches, in the background, a bounded way ahead of their consumer.
// Streams and a Reader's own reading ahead are both built on it.
#pragma once

#include "aio/worker_group.hpp"

#include <deque>
#include <future>

namespace dscheckpoint::checkpoint {

// It belongs to one thread. Its destructor stops the reads and waits for them.
class Prefetcher {
public:
  static constexpr std::uint64_t batch_bytes = std::uint64_t{48}
                                               << 20; // a larger tensor gets its own

  // The tensors at the positions [first, end) of the list.
  struct Batch {
    std::size_t first = 0;
    std::size_t end = 0;
    std::function<void()> read;   // it runs on another thread
    std::shared_ptr<void> memory; // whatever must last as long as the batch
  };
  // Allocates the batch's memory, and sets `read` and `memory`. It runs on the consumer's thread,
  // inside next() or start_more().
  using Prepare = std::function<void(Batch&)>;

  // The first batches are small, so that the first tensor comes soon, and so that little is wasted
  // if no more are wanted.
  Prefetcher(aio::Context& context, std::vector<std::uint64_t> sizes_bytes,
             std::uint64_t most_batch_bytes = batch_bytes);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  ~Prefetcher();

  // Returns the next batch when it has been read, or nothing after the last. If that read has
  // failed, this call and all later ones throw its failure. After an interrupted wait it may be
  // called again.
  std::optional<Batch> next(const Prepare& prepare);
  // Call it after next(), so that the reading goes on while the consumer works.
  void start_more(const Prepare& prepare);

private:
  struct Running {
    Batch batch;
    std::uint64_t size_bytes;
    std::unique_ptr<aio::WorkerGroup> group;
    std::shared_future<void> outcome;
    std::thread thread;
  };

  aio::Context& context_;
  std::vector<std::uint64_t> sizes_bytes_;
  std::uint64_t process_ = aio::process_id();
  std::size_t next_position_ = 0;
  std::uint64_t most_batch_bytes_;
  std::uint64_t next_batch_bytes_ = most_batch_bytes_ / 16;
  std::unique_ptr<std::deque<Running>> running_ = std::make_unique<std::deque<Running>>();
};

} // namespace dscheckpoint::checkpoint
