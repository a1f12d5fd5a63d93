#include "device/strided.hpp"

#include <algorithm>
#include <numeric>

namespace dscheckpoint::device {
namespace {

// A host copy of one box of a view, which keeps the order of the GPU's memory but has no gaps.
class PackedBox {
public:
  explicit PackedBox(const ViewBox& box)
      : start_(static_cast<std::uint64_t>(box.distance_bytes)),
        host_axes_(box.axes.begin(), box.axes.end()), run_bytes_(box.axes.back().length),
        size_bytes_(run_bytes_) {
    std::vector<std::size_t> order(box.axes.size() - 1);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](std::size_t axis) { return box.axes[axis].stride_bytes; });
    for (const std::size_t axis : order) {
      const auto [length, stride] = box.axes[axis];
      if (length == 1 || stride == 0) continue;
      if (gpu_axes_.empty() && static_cast<std::uint64_t>(stride) == run_bytes_) {
        run_bytes_ *= length;
      } else {
        gpu_axes_.push_back(box.axes[axis]);
      }
      host_axes_[axis].stride_bytes = static_cast<std::int64_t>(size_bytes_);
      size_bytes_ *= length;
    }
    // Pinning memory for one use would cost more than it gains.
    bytes_.reset(new std::byte[size_bytes_]); // make_unique would zero it
  }

  [[nodiscard]] ViewAxes host_axes() const { return host_axes_; }
  [[nodiscard]] std::byte* data() const { return bytes_.get(); }

  void move(Range& range, Direction direction) const {
    Copies copies;
    for (std::uint64_t run = 0; run < size_bytes_ / run_bytes_; ++run) {
      std::uint64_t offset = start_;
      std::uint64_t rest = run;
      for (const ViewAxis& axis : gpu_axes_) {
        offset += rest % axis.length * static_cast<std::uint64_t>(axis.stride_bytes);
        rest /= axis.length;
      }
      const std::span host(data() + run * run_bytes_, run_bytes_);
      direction == Direction::to_host ? copies.read(range, offset, host)
                                      : copies.write(range, offset, host);
    }
    copies.wait();
  }

private:
  std::uint64_t start_;
  std::vector<ViewAxis> host_axes_;
  std::vector<ViewAxis> gpu_axes_; // between runs, innermost first
  std::uint64_t run_bytes_;        // contiguous on the GPU
  std::uint64_t size_bytes_;
  std::unique_ptr<std::byte[]> bytes_;
};

} // namespace

void StridedRange::read(std::uint64_t offset, std::span<std::byte> out) const {
  for_each_box(axes_, offset, out.size(), [&](const ViewBox& box) {
    const PackedBox packed(box);
    packed.move(*range_, Direction::to_host);
    gather_box(packed.host_axes(), packed.data(), out.data() + box.offset);
  });
}

void StridedRange::write(std::uint64_t offset, std::span<const std::byte> bytes) {
  for_each_box(axes_, offset, bytes.size(), [&](const ViewBox& box) {
    const PackedBox packed(box);
    scatter_box(packed.host_axes(), bytes.data() + box.offset, packed.data());
    packed.move(*range_, Direction::to_device);
  });
}

} // namespace dscheckpoint::device
