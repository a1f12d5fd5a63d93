#include "interop/import/slab_cache.hpp"

#include "aio/system.hpp"

#include <algorithm>
#include <cstring>

namespace dscheckpoint::interop {

std::size_t SlabCache::large_slab_bytes() {
  const std::lock_guard lock(mutex_);
  if (settings_.large_slab_bytes == 0) {
    settings_.large_slab_bytes = aio::usable_memory_bytes() / 2 / settings_.most_slabs;
  }
  return std::max(settings_.large_slab_bytes, settings_.slab_bytes);
}

std::shared_ptr<SlabCache::Slab> SlabCache::find_or_add(const Place& place) {
  const std::lock_guard lock(mutex_);
  const auto found =
      std::ranges::find_if(recent_, [&](const auto& slab) { return slab->place == place; });
  if (found != recent_.end()) {
    recent_.splice(recent_.begin(), recent_, found);
  } else {
    if (recent_.size() >= settings_.most_slabs) recent_.pop_back();
    recent_.emplace_front(std::make_shared<Slab>())->place = place;
  }
  return recent_.front();
}

void SlabCache::read(const Place& place, std::uint64_t offset, std::span<std::byte> out,
                     const std::function<void(std::byte*)>& gather) {
  const std::shared_ptr<Slab> slab = find_or_add(place);
  if (const std::lock_guard lock(slab->mutex); slab->bytes.size() == 0) {
    aio::Buffer bytes(place.size_bytes);
    // The first step of a transposition touches every page, which for gigabytes takes seconds.
    constexpr std::size_t step_bytes = std::size_t{16} << 20;
    for (std::size_t at = 0; at < bytes.size(); at += step_bytes) {
      poll();
      aio::prefault(bytes.data() + at, std::min(step_bytes, bytes.size() - at));
    }
    gather(bytes.data());
    slab->bytes = std::move(bytes);
  }
  std::memcpy(out.data(), slab->bytes.data() + offset, out.size());
  const std::lock_guard lock(mutex_);
  slab->bytes_read += out.size();
  if (slab->bytes_read >= place.size_bytes) recent_.remove(slab);
}

} // namespace dscheckpoint::interop
