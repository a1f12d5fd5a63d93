#include "aio/buffer_pins.hpp"
#include "aio/per_process.hpp"
#include "aio/system.hpp"
#include "base/failure.hpp"
#include "dscheckpoint/aio.hpp"
#include "dscheckpoint/limits.hpp"

#include <map>
#include <mutex>

namespace dscheckpoint::aio {
namespace {

// The Buffers of one process.
class BufferTable {
public:
  struct Entry {
    std::span<std::byte> bytes;
    std::mutex mutex;
    Unpin unpin;
  };

  void add(std::span<std::byte> bytes) {
    const std::lock_guard lock(mutex_);
    entries_[bytes.data()].bytes = bytes;
  }

  Entry* find(const std::byte* address) {
    const std::lock_guard lock(mutex_);
    auto after = entries_.upper_bound(address);
    if (after == entries_.begin()) return nullptr;
    Entry& entry = (--after)->second;
    return std::less()(address, std::to_address(entry.bytes.end())) ? &entry : nullptr;
  }

  Unpin remove(const std::byte* data) {
    const std::lock_guard lock(mutex_);
    return std::move(entries_.extract(data).mapped().unpin);
  }

private:
  std::mutex mutex_;
  std::map<const std::byte*, Entry> entries_;
};

} // namespace

std::span<std::byte> pin_buffer(const std::byte* address, const Pin& pin) {
  BufferTable::Entry* entry = per_process<BufferTable>().find(address);
  if (entry == nullptr) return {};
  const std::lock_guard lock(entry->mutex);
  if (!entry->unpin) pin(entry->bytes, entry->unpin);
  return entry->bytes;
}

Buffer::Buffer(std::size_t size_bytes) : size_(size_bytes), process_(process_id()) {
  if (size_bytes == 0) return;
  check_limit("a buffer's size", size_bytes, limits::max_total_bytes);
  data_ = map_pages(size_bytes);
  if (data_ == nullptr) {
    throw Error(Fault{.kind = ErrorKind::io,
                      .cause = text("no memory for a buffer of {}", human_size(size_bytes)),
                      .operation = "allocate",
                      .advice = "Free some memory, or lower the queue depth or the block size"});
  }
  per_process<BufferTable>().add(bytes());
}

Buffer::Buffer(Buffer&& other) noexcept { *this = std::move(other); }

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  std::swap(process_, other.process_);
  return *this;
}

Buffer::~Buffer() {
  if (data_ == nullptr || process_ != process_id()) return;
  const Unpin unpin = per_process<BufferTable>().remove(data_);
  if (!unpin || unpin()) unmap_pages(data_, size_);
}

int Buffer::lock() { return size_ == 0 ? 0 : lock_pages(data_, size_); }

} // namespace dscheckpoint::aio
