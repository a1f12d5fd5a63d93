#include "aio/system.hpp"
#include "base/failure.hpp"
#include "dscheckpoint/aio.hpp"
#include "dscheckpoint/limits.hpp"

namespace dscheckpoint::aio {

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
}

Buffer::Buffer(Buffer&& other) noexcept { *this = std::move(other); }

Buffer& Buffer::operator=(Buffer&& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  std::swap(process_, other.process_);
  return *this;
}

Buffer::~Buffer() {
  if (data_ != nullptr && process_ == process_id()) unmap_pages(data_, size_);
}

int Buffer::lock() { return size_ == 0 ? 0 : lock_pages(data_, size_); }

} // namespace dscheckpoint::aio
