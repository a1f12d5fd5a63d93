// Data and Target, and their strided forms.
#include "base/expansion.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "base/stream_copy.hpp"
#include "base/strided_copy.hpp"
#include "base/text.hpp"
#include "dscheckpoint/reader.hpp"
#include "dscheckpoint/save.hpp"

#include <algorithm>
#include <cstring>

namespace dscheckpoint {
namespace {

// Copies between a strided view and its row-major bytes.
class StridedView final : public Source, public Sink {
public:
  StridedView(const void* first, std::size_t element_bytes, const Shape& shape,
              const std::vector<std::int64_t>& strides)
      : first_(static_cast<std::byte*>(const_cast<void*>(first))) {
    if (strides.size() != shape.size() || element_bytes == 0) {
      refuse("a view needs an element size, and one stride for each dimension");
    }
    const std::uint64_t count = byte_size(DType::u8, shape);
    check_limit("a view's element count", count, limits::max_total_bytes / element_bytes);
    size_bytes_ = count * element_bytes;
    axes_ = merged_axes(element_bytes, shape, strides);
  }

  [[nodiscard]] bool contiguous() const { return axes_.size() == 1; }
  [[nodiscard]] std::uint64_t size_bytes() const { return size_bytes_; }

  // The size of the memory from its lowest element to its highest, but at most size_bytes().
  [[nodiscard]] std::uint64_t held_bytes() const {
    std::uint64_t span = axes_.back().length;
    for (const ViewAxis& axis : ViewAxes(axes_).first(axes_.size() - 1)) {
      const auto bits = static_cast<std::uint64_t>(axis.stride_bytes);
      const std::uint64_t step = axis.stride_bytes < 0 ? 0 - bits : bits;
      if (step > (size_bytes_ - span) / (axis.length - 1)) return size_bytes_;
      span += step * (axis.length - 1);
    }
    return span;
  }

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    for_each_box(axes_, offset, out.size(), [&](const ViewBox& box) {
      gather_box(box.axes, first_ + box.distance_bytes, out.data() + box.offset);
    });
  }

  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    for_each_box(axes_, offset, bytes.size(), [&](const ViewBox& box) {
      scatter_box(box.axes, bytes.data() + box.offset, first_ + box.distance_bytes);
    });
  }

private:
  std::byte* first_;
  std::uint64_t size_bytes_ = 0;
  std::vector<ViewAxis> axes_;
};

void check_range(std::uint64_t offset, std::uint64_t size, std::uint64_t limit) {
  if (!fits(offset, size, limit)) {
    refuse("{} bytes at offset {} lie outside a buffer of {}", size, offset, limit);
  }
}

} // namespace

void check_expansion(std::uint64_t size_bytes, std::uint64_t held_bytes) {
  if (size_bytes <= max_expanded_bytes(held_bytes)) return;
  refuse("broadcast or overlapping views repeat {} of memory to make {}, over the limit of {}; "
         "save what they view instead",
         human_size(held_bytes), human_size(size_bytes),
         human_size(max_expanded_bytes(held_bytes)));
}

Data Data::strided(const void* first, std::size_t element_bytes, const Shape& shape,
                   const std::vector<std::int64_t>& strides_bytes) {
  const auto view = std::make_shared<StridedView>(first, element_bytes, shape, strides_bytes);
  check_expansion(view->size_bytes(), view->held_bytes());
  return view->contiguous() ? Data(first, view->size_bytes()) : Data(view, 0, view->size_bytes());
}

Data Data::slice(std::uint64_t offset, std::uint64_t size_bytes) const {
  check_range(offset, size_bytes, size_bytes_);
  if (source_) return {source_, offset_ + offset, size_bytes};
  return {memory_ == nullptr ? nullptr : memory_ + offset, size_bytes};
}

void Data::read(std::uint64_t offset, std::span<std::byte> out) const {
  check_range(offset, out.size(), size_bytes_);
  if (out.empty()) return;
  if (source_) return source_->read(offset_ + offset, out);
  if (memory_ == nullptr) refuse("the data to save is a null pointer");
  std::memcpy(out.data(), memory_ + offset, out.size());
}

Target Target::strided(void* first, std::size_t element_bytes, const Shape& shape,
                       const std::vector<std::int64_t>& strides_bytes) {
  const auto view = std::make_shared<StridedView>(first, element_bytes, shape, strides_bytes);
  return view->contiguous() ? Target(first, view->size_bytes())
                            : Target(view, 0, view->size_bytes());
}

void Target::write(std::uint64_t offset, std::span<const std::byte> bytes) const {
  check_range(offset, bytes.size(), size_bytes_);
  if (bytes.empty()) return;
  if (sink_) return sink_->write(offset_ + offset, bytes);
  if (memory_ == nullptr) refuse("the target to fill is a null pointer");
  stream_copy(bytes, memory_ + offset);
}

std::span<std::byte> Target::lend(std::uint64_t offset, std::size_t size_bytes) const {
  check_range(offset, size_bytes, size_bytes_);
  if (sink_) return sink_->lend(offset_ + offset, size_bytes);
  return memory_ == nullptr ? std::span<std::byte>() : std::span(memory_ + offset, size_bytes);
}

} // namespace dscheckpoint
