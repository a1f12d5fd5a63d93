// Writing a file as one stream of large aligned writes, wherever the appends end.
#pragma once

#include "aio/channel.hpp"
#include "store/object.hpp"

#include <condition_variable>
#include <thread>

namespace dscheckpoint::store {

// Appends go into a ring of chunks, with streaming stores. A thread of its own writes each chunk
// that is full, in order. Writes of odd sizes, and syncs along the way, each cost a seventh or more
// of the speed on some disks, and some storage takes no writes out of order.
class StreamWriter final : public ObjectWriter {
public:
  StreamWriter(aio::Context& context, const Path& path, WriteHints hints,
               const aio::VolumeStatus& volume);
  StreamWriter(const StreamWriter&) = delete;
  StreamWriter& operator=(const StreamWriter&) = delete;
  ~StreamWriter() override { stop(); }

  std::uint64_t append(std::span<const std::byte> bytes, const OnPlaced& on_placed) override;
  void finish() override;
  [[nodiscard]] bool has_backlog() const override;

private:
  struct Chunk {
    std::size_t filled_bytes = 0;
    bool written = false;
  };

  [[nodiscard]] Chunk& chunk(std::uint64_t number) { return chunks_[number % chunks_.size()]; }
  void put(std::uint64_t offset, std::span<const std::byte> bytes);
  void wait_until(std::unique_lock<std::mutex>& lock, const std::function<bool()>& done);
  void stop();

  // On the writing thread.
  void write_chunks();
  void start_write(aio::Channel& channel, std::uint64_t number, std::size_t size_bytes);
  void note_written(std::uint64_t number, const aio::Transfer& transfer);
  void note_failure(const Error& error);

  aio::Context& context_;
  WriteHints hints_;
  std::shared_ptr<aio::File> file_;
  bool reserved_;
  std::size_t chunk_bytes_;
  std::vector<Chunk> chunks_;
  aio::Buffer ring_;
  std::atomic<std::uint64_t> end_{0};

  mutable std::mutex mutex_; // for `chunks_`, and all below
  std::condition_variable work_came_;
  std::condition_variable room_came_;
  // Counts of chunks, from the start of the file.
  std::uint64_t full_count_ = 0;
  std::uint64_t started_count_ = 0;
  std::uint64_t written_count_ = 0;
  bool one_at_a_time_;         // a write starts only when the one before it has ended
  bool order_refused_ = false; // the writes in flight are to end, and then be made again in order
  bool stopping_ = false;
  std::exception_ptr failure_;
  std::thread thread_;
};

} // namespace dscheckpoint::store
