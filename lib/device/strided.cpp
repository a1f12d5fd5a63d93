#include "device/strided.hpp"

#include "base/failure.hpp"

#include <algorithm>
#include <numeric>

namespace dscheckpoint::device {

Packing::Packing(std::size_t element_bytes, const Shape& shape,
                 const std::vector<std::int64_t>& strides)
    : element_bytes_(element_bytes), shape_(shape), packed_strides_(shape.size()),
      run_bytes_(element_bytes), packed_bytes_(element_bytes) {
  const Data checked = Data::strided(nullptr, element_bytes, shape, strides);
  size_bytes_ = checked.size_bytes();
  is_contiguous_ = checked.source() == nullptr;
  if (is_contiguous_) return;
  std::vector<std::size_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t axis) { return strides[axis]; });
  for (const std::size_t axis : order) {
    if (shape[axis] == 1 || strides[axis] == 0) continue;
    if (strides[axis] < 0) refuse("a view of GPU memory cannot have a negative stride");
    const auto stride = static_cast<std::uint64_t>(strides[axis]);
    if (axes_.empty() && stride == run_bytes_) {
      run_bytes_ *= shape[axis];
    } else {
      axes_.push_back({shape[axis], stride});
    }
    packed_strides_[axis] = static_cast<std::int64_t>(packed_bytes_);
    packed_bytes_ *= shape[axis];
  }
}

void Packing::for_each_run(
    std::byte* packed, const std::function<void(std::uint64_t, std::span<std::byte>)>& copy) const {
  for (std::uint64_t run = 0; run < packed_bytes_ / run_bytes_; ++run) {
    std::uint64_t offset = 0;
    std::uint64_t rest = run;
    for (const Axis& axis : axes_) {
      offset += rest % axis.length * axis.stride;
      rest /= axis.length;
    }
    copy(offset, {packed + run * run_bytes_, run_bytes_});
  }
}

void StridedRange::move(Direction direction, std::byte* packed) const {
  Copies copies;
  packing_.for_each_run(packed, [&](std::uint64_t offset, std::span<std::byte> run) {
    direction == Direction::to_host ? copies.read(*range_, offset, run)
                                    : copies.write(*range_, offset, run);
  });
  copies.wait();
}

StridedRange::Packed StridedRange::packed(Direction direction) const {
  const std::lock_guard lock(mutex_);
  if (!packed_) {
    // Pinning memory for one use would cost more than it gains.
    Packed made(new std::byte[packing_.packed_bytes()]);
    if (direction == Direction::to_host) move(direction, made.get());
    packed_ = std::move(made);
  }
  return packed_;
}

bool StridedRange::count_moved(std::size_t size_bytes) const {
  const std::lock_guard lock(mutex_);
  moved_bytes_ += size_bytes;
  if (moved_bytes_ < packing_.size_bytes()) return false;
  moved_bytes_ = 0;
  packed_.reset();
  return true;
}

void StridedRange::read(std::uint64_t offset, std::span<std::byte> out) const {
  const Packed copy = packed(Direction::to_host);
  packing_.over<Data>(copy.get()).read(offset, out);
  count_moved(out.size());
}

void StridedRange::write(std::uint64_t offset, std::span<const std::byte> bytes) {
  const Packed copy = packed(Direction::to_device);
  packing_.over<Target>(copy.get()).write(offset, bytes);
  if (count_moved(bytes.size())) move(Direction::to_device, copy.get());
}

} // namespace dscheckpoint::device
