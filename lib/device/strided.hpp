// A view of GPU memory that is not contiguous.
#pragma once

#include "device/range.hpp"

#include <mutex>

namespace dscheckpoint::device {

// Where a view's bytes lie, and where they lie in a copy that keeps their order but has no gaps.
class Packing {
public:
  Packing(std::size_t element_bytes, const Shape& shape, const std::vector<std::int64_t>& strides);

  [[nodiscard]] std::uint64_t size_bytes() const { return size_bytes_; } // of the view
  [[nodiscard]] std::uint64_t packed_bytes() const { return packed_bytes_; }
  [[nodiscard]] bool is_contiguous() const { return is_contiguous_; }

  template <class View> [[nodiscard]] View over(std::byte* packed) const {
    return View::strided(packed, element_bytes_, shape_, packed_strides_);
  }

  // Calls `copy` for each contiguous run, with its offset in the view's memory.
  void for_each_run(std::byte* packed,
                    const std::function<void(std::uint64_t, std::span<std::byte>)>& copy) const;

private:
  struct Axis {
    std::uint64_t length;
    std::uint64_t stride;
  };

  std::size_t element_bytes_;
  Shape shape_;
  std::vector<std::int64_t> packed_strides_;
  std::vector<Axis> axes_; // between runs, innermost first
  std::uint64_t run_bytes_;
  std::uint64_t size_bytes_;
  std::uint64_t packed_bytes_;
  bool is_contiguous_;
};

// The GPU runs no kernel of ours, so the host puts the elements in order. It holds a packed copy
// from the first byte that is moved to the last. The view's gaps are neither read nor written.
class StridedRange final : public Source, public Sink {
public:
  StridedRange(std::shared_ptr<Range> range, Packing packing)
      : range_(std::move(range)), packing_(std::move(packing)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override;
  void write(std::uint64_t offset, std::span<const std::byte> bytes) override;

private:
  using Packed = std::shared_ptr<std::byte[]>;

  [[nodiscard]] Packed packed(Direction direction) const;
  bool count_moved(std::size_t size_bytes) const; // returns whether they were the last
  void move(Direction direction, std::byte* packed) const;

  std::shared_ptr<Range> range_;
  Packing packing_;
  mutable std::mutex mutex_;
  mutable Packed packed_;
  mutable std::uint64_t moved_bytes_ = 0;
};

} // namespace dscheckpoint::device
