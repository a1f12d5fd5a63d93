// The parts of transposed and strided views that have been gathered, and are still being read.
#pragma once

#include "aio/context.hpp"
#include "dscheckpoint/aio.hpp"

#include <list>

namespace dscheckpoint::interop {

using Poll = std::function<void()>; // as aio::Context::poll()

// One block of a transposed matrix takes a few bytes from every row of the file. Gathering a slab
// of many blocks at once makes those reads fewer and longer. Threads may share the cache.
class SlabCache {
public:
  struct Settings {
    std::size_t slab_bytes = std::size_t{32} << 20;
    // The largest slab over deflated storage, where each slab costs a pass through all of it. 0
    // divides half of this process's memory among the slabs.
    // There is one slab more than there are threads.
    std::size_t large_slab_bytes = 0;
    // Where each worker writes a shard of its own, each is in a slab of its own. With room for
    // fewer, every block would evict a slab and gather another.
    std::size_t most_slabs = 2;
    Poll poll = [] {};
  };

  struct Place {
    std::shared_ptr<const void> view; // a token that no later view can have the address of
    std::uint64_t start = 0;
    std::uint64_t size_bytes = 0;

    bool operator==(const Place&) const = default;
  };

  explicit SlabCache(Settings settings) : settings_(std::move(settings)) {}

  [[nodiscard]] std::size_t slab_bytes() const { return settings_.slab_bytes; }
  [[nodiscard]] std::size_t large_slab_bytes();
  void poll() const { settings_.poll(); }

  // Copies from `offset` in a slab, which `gather` first fills if it is not held. A slab is freed
  // once as many bytes have been read from it as it has.
  void read(const Place& place, std::uint64_t offset, std::span<std::byte> out,
            const std::function<void(std::byte*)>& gather);

private:
  struct Slab {
    Place place;
    std::uint64_t bytes_read = 0;
    std::mutex mutex;  // for `bytes`
    aio::Buffer bytes; // empty until it is gathered
  };

  std::shared_ptr<Slab> find_or_add(const Place& place);

  Settings settings_;
  std::mutex mutex_;
  std::list<std::shared_ptr<Slab>> recent_; // the latest used first
};

} // namespace dscheckpoint::interop
