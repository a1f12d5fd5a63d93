// A view of GPU memory that is not contiguous.
#pragma once

#include "base/strided_copy.hpp"
#include "device/range.hpp"

namespace dscheckpoint::device {

// The GPU runs no kernel of ours, so the host puts the elements in order. Each call moves only the
// bytes that it is asked for, through host memory of that size. The view's gaps are neither read
// nor written.
class StridedRange final : public Source, public Sink {
public:
  // No stride may be negative.
  StridedRange(std::shared_ptr<Range> range, std::vector<ViewAxis> axes)
      : range_(std::move(range)), axes_(std::move(axes)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override;
  void write(std::uint64_t offset, std::span<const std::byte> bytes) override;

private:
  std::shared_ptr<Range> range_;
  std::vector<ViewAxis> axes_;
};

} // namespace dscheckpoint::device
