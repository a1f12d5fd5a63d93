// Cuts a tensor into chunks as its blocks arrive. A chunk within one block is not copied.
#pragma once

#include "dscheckpoint/reader.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>

namespace dscheckpoint::auditing {

class ChunkSink final : public Sink {
public:
  using Visit = std::function<void(std::uint64_t number, std::span<const std::byte>)>;

  ChunkSink(std::uint64_t size_bytes, std::uint64_t chunk_bytes, Visit visit)
      : size_bytes_(size_bytes), chunk_bytes_(chunk_bytes), visit_(std::move(visit)) {}

  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    while (!bytes.empty()) {
      const std::uint64_t number = offset / chunk_bytes_;
      const std::uint64_t skipped = offset % chunk_bytes_;
      const std::uint64_t whole = std::min(chunk_bytes_, size_bytes_ - number * chunk_bytes_);
      const std::span part = bytes.first(std::min<std::uint64_t>(bytes.size(), whole - skipped));
      part.size() == whole ? visit_(number, part) : gather(number, whole, skipped, part);
      offset += part.size();
      bytes = bytes.subspan(part.size());
    }
  }

private:
  struct Unfinished {
    std::vector<std::byte> bytes;
    std::uint64_t filled_bytes = 0;
  };

  void gather(std::uint64_t number, std::uint64_t whole, std::uint64_t skipped,
              std::span<const std::byte> part) {
    std::unique_lock lock(mutex_);
    Unfinished& chunk = unfinished_[number];
    chunk.bytes.resize(whole);
    std::copy(part.begin(), part.end(), &chunk.bytes[skipped]);
    if ((chunk.filled_bytes += part.size()) < whole) return;
    const auto finished = unfinished_.extract(number);
    lock.unlock();
    visit_(number, finished.mapped().bytes);
  }

  std::uint64_t size_bytes_;
  std::uint64_t chunk_bytes_;
  Visit visit_;
  std::mutex mutex_;
  std::map<std::uint64_t, Unfinished> unfinished_;
};

} // namespace dscheckpoint::auditing
