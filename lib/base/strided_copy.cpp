#include "base/strided_copy.hpp"

#include "base/plane_copy.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <utility>

namespace dscheckpoint {
namespace {

// Each axis but the run has a length of 2 or more, and a view has fewer than 2^64 bytes.
constexpr std::size_t most_view_axes = 64;

void copy_planes(std::span<const CopyAxis> outer, const CopyPlane& plane, const std::byte* from,
                 std::byte* to) {
  if (outer.empty()) return copy_plane(plane, from, to);
  const CopyAxis axis = outer.front();
  for (std::int64_t i = 0; i < axis.length; ++i) {
    copy_planes(outer.subspan(1), plane, from + i * axis.from, to + i * axis.to);
  }
}

void copy_view_box(ViewAxes box, bool reads_view, const std::byte* from, std::byte* to) {
  const std::size_t run_bytes = box.back().length;
  const std::size_t count = box.size() - 1;
  if (count == 0) return static_cast<void>(std::memcpy(to, from, run_bytes));

  // The plane has the axis that is innermost in row-major order, and that which is innermost in the
  // view, if it is another.
  std::array<CopyAxis, most_view_axes> axes;
  std::size_t closest = count - 1;
  auto row_stride = static_cast<std::int64_t>(run_bytes);
  for (std::size_t i = count; i-- > 0;) {
    const auto length = static_cast<std::int64_t>(box[i].length);
    const std::int64_t stride = box[i].stride_bytes;
    axes[i] =
        reads_view ? CopyAxis{length, stride, row_stride} : CopyAxis{length, row_stride, stride};
    row_stride *= length;
    if (length > 1 && std::abs(stride) < std::abs(box[closest].stride_bytes)) closest = i;
  }
  CopyPlane plane{axes[count - 1], {1, 0, 0}, run_bytes, reads_view};
  std::span<CopyAxis> outer(axes.data(), count - 1);
  if (closest < outer.size()) {
    plane.down = axes[closest];
    std::shift_left(outer.begin() + static_cast<std::ptrdiff_t>(closest), outer.end(), 1);
    outer = outer.first(outer.size() - 1);
    if (reads_view) std::swap(plane.across, plane.down);
  }
  if (!outer.empty()) {
    plane.repeat = outer.back();
    outer = outer.first(outer.size() - 1);
  }
  copy_planes(outer, plane, from, to);
}

} // namespace

std::vector<ViewAxis> merged_axes(std::size_t element_bytes, const Shape& shape,
                                  const std::vector<std::int64_t>& strides_bytes) {
  if (std::ranges::count(shape, 0U) > 0) return {{0, 1}};
  std::vector<ViewAxis> axes{{element_bytes, 1}};
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1) continue;
    ViewAxis& inner = axes.back();
    if (static_cast<std::uint64_t>(strides_bytes[axis]) ==
        static_cast<std::uint64_t>(inner.stride_bytes) * inner.length) {
      inner.length *= shape[axis];
    } else {
      axes.push_back({shape[axis], strides_bytes[axis]});
    }
  }
  std::reverse(axes.begin(), axes.end());
  return axes;
}

void for_each_box(ViewAxes view, std::uint64_t offset, std::size_t size_bytes,
                  const std::function<void(const ViewBox&)>& visit) {
  std::array<ViewAxis, most_view_axes> axes;
  for (std::size_t done = 0; done < size_bytes;) {
    // The box takes whole axes, from the innermost outwards, and a part of the next.
    std::size_t axis = view.size() - 1;
    std::uint64_t index = offset + done; // in steps along `axis`
    std::uint64_t step_bytes = 1;
    const std::uint64_t rest_bytes = size_bytes - done;
    while (axis > 0 && index % view[axis].length == 0 &&
           step_bytes * view[axis].length <= rest_bytes) {
      axes[axis] = view[axis];
      index /= view[axis].length;
      step_bytes *= view[axis--].length;
    }
    const std::uint64_t steps =
        std::min(view[axis].length - index % view[axis].length, rest_bytes / step_bytes);
    axes[axis] = {steps, view[axis].stride_bytes};
    std::int64_t distance = 0;
    for (std::size_t outer = axis + 1; outer-- > 0; index /= view[outer].length) {
      distance += static_cast<std::int64_t>(index % view[outer].length) * view[outer].stride_bytes;
    }
    visit({{&axes[axis], view.size() - axis}, distance, done, steps * step_bytes});
    done += steps * step_bytes;
  }
}

void gather_box(ViewAxes box, const std::byte* first, std::byte* rows) {
  copy_view_box(box, true, first, rows);
}

void scatter_box(ViewAxes box, const std::byte* rows, std::byte* first) {
  copy_view_box(box, false, rows, first);
}

} // namespace dscheckpoint
