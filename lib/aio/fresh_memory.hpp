// Filling memory that was just allocated, whose page faults would cost more than the copy.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>

namespace dscheckpoint::aio {

// The new arrays of one load. An allocator lays them end to end, and few are large enough to hold
// many huge pages, so a huge page is also put behind each place where neighbours meet.
class FreshMemory {
public:
  void add(std::span<std::byte> array); // all of them before the first prepare()
  // Maps a range that is about to be written, and returns it. Threads may do so side by side.
  std::span<std::byte> prepare(std::span<std::byte> bytes);

private:
  // An aligned range of the size of a huge page, which no one array covers.
  struct Joint {
    std::size_t covered_bytes = 0;
    std::mutex mutex;
    bool prepared = false;
  };

  std::map<std::uintptr_t, Joint> joints_; // by address
  std::atomic<bool> merging_{true};
};

} // namespace dscheckpoint::aio
