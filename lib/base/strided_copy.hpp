// Copying between a strided view and the same elements in row-major order.
//
// A range of the row-major bytes is cut into a few boxes. Each box is copied in tiles, so that both
// sides use whole cache lines even when the view orders its dimensions differently.
#pragma once

#include "dscheckpoint/tensor.hpp"

#include <functional>
#include <span>

namespace dscheckpoint {

struct ViewAxis {
  std::uint64_t length;
  std::int64_t stride_bytes;
};

// The axes of a view or a box, outermost first. The last one is a run of contiguous bytes.
using ViewAxes = std::span<const ViewAxis>;

// Returns the fewest axes that describe the view. A contiguous or empty view has only its run.
std::vector<ViewAxis> merged_axes(std::size_t element_bytes, const Shape& shape,
                                  const std::vector<std::int64_t>& strides_bytes);

struct ViewBox {
  ViewAxes axes;
  std::int64_t distance_bytes; // of its first byte from the view's
  std::size_t offset;          // of its row-major bytes in the range
  std::size_t size_bytes;
};

// Calls `visit` for boxes that together hold a range of the view's row-major bytes.
void for_each_box(ViewAxes view, std::uint64_t offset, std::size_t size_bytes,
                  const std::function<void(const ViewBox&)>& visit);

// `first` is the first byte of the box, and `rows` holds the box in row-major order.
void gather_box(ViewAxes box, const std::byte* first, std::byte* rows);
void scatter_box(ViewAxes box, const std::byte* rows, std::byte* first);

} // namespace dscheckpoint
