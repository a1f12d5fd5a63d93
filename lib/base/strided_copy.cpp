#include "base/strided_copy.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <utility>

namespace dscheckpoint {
namespace {

// Each axis but the run has a length of 2 or more, and a view has fewer than 2^64 bytes.
constexpr std::size_t most_view_axes = 64;

// An axis of one copy, with its strides in the memory that is read and in that which is written.
struct CopyAxis {
  std::int64_t length;
  std::int64_t from;
  std::int64_t to;
};

// Two axes of a copy. `across` has the shorter stride on the side that is read.
struct CopyPlane {
  CopyAxis across;
  CopyAxis down;
  std::size_t run_bytes;
};

using PlaneCopier = void (*)(const CopyPlane&, const std::byte*, std::byte*);

// Copies one run at a time. With `Width`, the size of a run, known here, that is a single move.
template <std::size_t Width>
void copy_plane_by_runs(const CopyPlane& plane, const std::byte* from, std::byte* to) {
  const std::size_t run_bytes = Width == 0 ? plane.run_bytes : Width;
  const bool down_is_inner = plane.down.length >= std::min<std::int64_t>(plane.across.length, 8);
  const CopyAxis inner = down_is_inner ? plane.down : plane.across;
  const CopyAxis outer = down_is_inner ? plane.across : plane.down;
  const std::int64_t strip_length = outer.length == 1 ? inner.length : 32;
  for (std::int64_t strip = 0; strip < inner.length; strip += strip_length) {
    const std::int64_t end = std::min(strip + strip_length, inner.length);
    for (std::int64_t i = 0; i < outer.length; ++i) {
      for (std::int64_t j = strip; j < end; ++j) {
        std::memcpy(to + i * outer.to + j * inner.to, from + i * outer.from + j * inner.from,
                    run_bytes);
      }
    }
  }
}

#if defined(__clang__) || (defined(__GNUC__) && __GNUC__ >= 12)
#define DSCHECKPOINT_VECTOR_SHUFFLES

// The compiler maps these vectors to SSE2 or NEON, which every supported processor has.
template <class Element> struct SquareTile {
  typedef Element Row __attribute__((vector_size(16)));
  static constexpr std::size_t edge = 16 / sizeof(Element);
  using Rows = Row[edge]; // std::array would drop the attribute

  template <std::size_t Half, std::size_t... Lane>
  static Row interleaved(Row one, Row other, std::index_sequence<Lane...> /*lanes*/) {
    return __builtin_shufflevector(one, other, (Half * edge / 2 + Lane / 2 + Lane % 2 * edge)...);
  }

  // Interleaving the upper half of the rows with the lower, log2(edge) times, transposes them.
  template <std::size_t Done, std::size_t... I>
  [[gnu::always_inline]] static void finish(const Rows& rows, std::byte* to, std::int64_t to_stride,
                                            std::index_sequence<I...> all) {
    if constexpr (Done == edge) {
      (std::memcpy(to + std::int64_t{I} * to_stride, &rows[I], sizeof(Row)), ...);
    } else {
      const Rows next{interleaved<I % 2>(rows[I / 2], rows[I / 2 + edge / 2], all)...};
      finish<2 * Done>(next, to, to_stride, all);
    }
  }

  template <std::size_t... I>
  [[gnu::always_inline]] static void transpose(const std::byte* from, std::int64_t from_stride,
                                               std::byte* to, std::int64_t to_stride,
                                               std::index_sequence<I...> all) {
    Rows rows;
    (std::memcpy(&rows[I], from + std::int64_t{I} * from_stride, sizeof(Row)), ...);
    finish<1>(rows, to, to_stride, all);
  }
};

// For a plane that is contiguous across where it is read, and down where it is written.
template <class Element>
void transpose_plane(const CopyPlane& plane, const std::byte* from, std::byte* to) {
  using Tile = SquareTile<Element>;
  constexpr std::int64_t width = sizeof(Element);
  constexpr std::int64_t edge = Tile::edge;
  constexpr std::int64_t line = 64 / width;
  const CopyAxis across = plane.across;
  const CopyAxis down = plane.down;
  if (across.from != width || down.to != width || std::min(across.length, down.length) < edge) {
    return copy_plane_by_runs<sizeof(Element)>(plane, from, to);
  }
  // A square of cache lines is finished before the next is begun. The last tile of an axis moves
  // back to fit, and so copies a few elements twice.
  const auto copy_square = [&](std::int64_t left, std::int64_t top) {
    const std::int64_t right = std::min(left + line, across.length);
    const std::int64_t bottom = std::min(top + line, down.length);
    for (std::int64_t i = left; i < right; i += edge) {
      const std::int64_t x = std::min(i, across.length - edge);
      for (std::int64_t j = top; j < bottom; j += edge) {
        const std::int64_t y = std::min(j, down.length - edge);
        Tile::transpose(from + x * width + y * down.from, down.from, to + x * across.to + y * width,
                        across.to, std::make_index_sequence<Tile::edge>{});
      }
    }
  };
  constexpr std::int64_t band = 4 * line;
  for (std::int64_t start = 0; start < down.length; start += band) {
    const std::int64_t end = std::min(start + band, down.length);
    for (std::int64_t left = 0; left < across.length; left += line) {
      for (std::int64_t top = start; top < end; top += line) copy_square(left, top);
    }
  }
}
#endif

template <class Element> constexpr PlaneCopier copier_of_elements() {
#ifdef DSCHECKPOINT_VECTOR_SHUFFLES
  return transpose_plane<Element>;
#else
  return copy_plane_by_runs<sizeof(Element)>;
#endif
}

PlaneCopier plane_copier(std::size_t run_bytes) {
  switch (run_bytes) {
  case 1: return copier_of_elements<std::uint8_t>();
  case 2: return copier_of_elements<std::uint16_t>();
  case 4: return copier_of_elements<std::uint32_t>();
  case 8: return copier_of_elements<std::uint64_t>();
  case 16: return copy_plane_by_runs<16>;
  default: return copy_plane_by_runs<0>;
  }
}

void copy_planes(std::span<const CopyAxis> outer, const CopyPlane& plane, PlaneCopier copier,
                 const std::byte* from, std::byte* to) {
  if (outer.empty()) return copier(plane, from, to);
  const CopyAxis axis = outer.front();
  for (std::int64_t i = 0; i < axis.length; ++i) {
    copy_planes(outer.subspan(1), plane, copier, from + i * axis.from, to + i * axis.to);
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
  CopyPlane plane{axes[count - 1], {1, 0, 0}, run_bytes};
  std::span<CopyAxis> outer(axes.data(), count - 1);
  if (closest < outer.size()) {
    plane.down = axes[closest];
    std::shift_left(outer.begin() + static_cast<std::ptrdiff_t>(closest), outer.end(), 1);
    outer = outer.first(outer.size() - 1);
    if (reads_view) std::swap(plane.across, plane.down);
  }
  copy_planes(outer, plane, plane_copier(run_bytes), from, to);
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
