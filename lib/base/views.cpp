// Data and Target, and their strided forms.
#include "base/expansion.hpp"
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "base/stream_copy.hpp"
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
      : first_(static_cast<std::byte*>(const_cast<void*>(first))), run_bytes_(element_bytes) {
    if (strides.size() != shape.size() || element_bytes == 0) {
      refuse("a view needs an element size, and one stride for each dimension");
    }
    const std::uint64_t count = byte_size(DType::u8, shape);
    check_limit("a view's element count", count, limits::max_total_bytes / element_bytes);
    size_bytes_ = count * element_bytes;
    for (std::size_t axis = shape.size(); count > 0 && axis-- > 0;) {
      if (shape[axis] == 1) continue;
      if (axes_.empty() && strides[axis] == static_cast<std::int64_t>(run_bytes_)) {
        run_bytes_ *= shape[axis];
      } else {
        axes_.push_back({shape[axis], strides[axis]});
      }
    }
  }

  [[nodiscard]] bool contiguous() const { return axes_.empty(); }
  [[nodiscard]] std::uint64_t size_bytes() const { return size_bytes_; }

  // The size of the memory from its lowest element to its highest, but at most size_bytes().
  [[nodiscard]] std::uint64_t held_bytes() const {
    std::uint64_t span = std::min(run_bytes_, size_bytes_);
    for (const Axis& axis : axes_) {
      const auto bits = static_cast<std::uint64_t>(axis.stride);
      const std::uint64_t step = axis.stride < 0 ? 0 - bits : bits;
      if (step > (size_bytes_ - span) / (axis.length - 1)) return size_bytes_;
      span += step * (axis.length - 1);
    }
    return span;
  }

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    walk(offset, out.size(), [&](std::byte* view, std::size_t at, auto size) {
      std::memcpy(out.data() + at, view, size);
    });
  }

  void write(std::uint64_t offset, std::span<const std::byte> bytes) override {
    walk(offset, bytes.size(), [&](std::byte* view, std::size_t at, auto size) {
      std::memcpy(view, bytes.data() + at, size);
    });
  }

private:
  struct Axis {
    std::uint64_t length;
    std::int64_t stride;
  };

  [[nodiscard]] std::byte* address_of(std::uint64_t run) const {
    std::int64_t distance = 0;
    for (const Axis& axis : axes_) {
      distance += static_cast<std::int64_t>(run % axis.length) * axis.stride;
      run /= axis.length;
    }
    return first_ + distance;
  }

  // Calls copy(address in the view, offset in the range, size) over a range of row-major bytes.
  template <class Copy> void walk(std::uint64_t offset, std::size_t size, Copy copy) const {
    const Axis inner = axes_.front();
    for (std::size_t done = 0; done < size;) {
      const std::uint64_t run = (offset + done) / run_bytes_;
      const std::uint64_t skipped = (offset + done) % run_bytes_;
      std::byte* address = address_of(run);
      if (skipped > 0 || size - done < run_bytes_) {
        const std::size_t part = std::min<std::uint64_t>(run_bytes_ - skipped, size - done);
        copy(address + skipped, done, part);
        done += part;
        continue;
      }
      const std::uint64_t count =
          std::min(inner.length - run % inner.length, (size - done) / run_bytes_);
      // A size known at compile time turns each memcpy into one move.
      const auto row = [&](auto run_bytes) {
        for (std::uint64_t i = 0; i < count; ++i) {
          copy(address + static_cast<std::int64_t>(i) * inner.stride, done + i * run_bytes,
               run_bytes);
        }
      };
      switch (run_bytes_) {
      case 1: row(std::integral_constant<std::size_t, 1>{}); break;
      case 2: row(std::integral_constant<std::size_t, 2>{}); break;
      case 4: row(std::integral_constant<std::size_t, 4>{}); break;
      case 8: row(std::integral_constant<std::size_t, 8>{}); break;
      default: row(run_bytes_);
      }
      done += count * run_bytes_;
    }
  }

  std::byte* first_;
  std::uint64_t run_bytes_; // contiguous in the view
  std::uint64_t size_bytes_ = 0;
  std::vector<Axis> axes_; // the others, innermost first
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

} // namespace dscheckpoint
