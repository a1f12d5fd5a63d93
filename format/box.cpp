#include "format/box.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"

#include <set>

namespace dscheckpoint::format {
namespace {

std::uint64_t volume(const Shape& shape) {
  std::uint64_t count = 1;
  for (const std::uint64_t length : shape) count *= length;
  return count;
}

std::uint64_t end_of(const Box& box, std::size_t axis) { return box.start[axis] + box.shape[axis]; }

std::size_t most_divided_axis(const std::vector<const Box*>& boxes, std::size_t rank) {
  std::size_t best = 0;
  std::size_t most_starts = 0;
  for (std::size_t axis = 0; axis < rank && most_starts < boxes.size(); ++axis) {
    std::set<std::uint64_t> starts;
    for (const Box* box : boxes) starts.insert(box->start[axis]);
    if (starts.size() > most_starts) {
      best = axis;
      most_starts = starts.size();
    }
  }
  return best;
}

// The boxes intersect.
Box shared_box(Box one, const Box& other) {
  for (std::size_t axis = 0; axis < one.shape.size(); ++axis) {
    const std::uint64_t end = std::min(end_of(one, axis), end_of(other, axis));
    one.start[axis] = std::max(one.start[axis], other.start[axis]);
    one.shape[axis] = end - one.start[axis];
  }
  return one;
}

// Halves the tensor until one element is left that none of the boxes, which are disjoint, holds.
Shape find_gap(const std::vector<const Box*>& boxes, const Shape& shape) {
  Box part = whole_box(shape);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    while (part.shape[axis] > 1) {
      const std::uint64_t length = part.shape[axis];
      part.shape[axis] = length / 2;
      std::uint64_t covered = 0;
      for (const Box* box : boxes) {
        if (intersect(*box, part)) covered += volume(shared_box(*box, part).shape);
      }
      if (covered < volume(part.shape)) continue;
      part.start[axis] += length / 2;
      part.shape[axis] = length - length / 2;
    }
  }
  return part.start;
}

} // namespace

Box whole_box(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }

bool intersect(const Box& one, const Box& other) {
  for (std::size_t axis = 0; axis < one.shape.size(); ++axis) {
    if (std::max(one.start[axis], other.start[axis]) >=
        std::min(end_of(one, axis), end_of(other, axis))) {
      return false;
    }
  }
  return true;
}

bool holds(const Box& outer, const Box& inner) {
  for (std::size_t axis = 0; axis < outer.shape.size(); ++axis) {
    if (inner.start[axis] < outer.start[axis] || end_of(inner, axis) > end_of(outer, axis)) {
      return false;
    }
  }
  return true;
}

std::string box_text(const Box& box) {
  return text("{} at {}", shape_text(box.shape), shape_text(box.start));
}

Box box_from(const Shape& shape, std::uint64_t first, std::uint64_t most) {
  Box box{Shape(shape.size()), Shape(shape.size(), 1)};
  bool growing = true;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    box.start[axis] = first % shape[axis];
    first /= shape[axis];
    if (!growing) continue;
    box.shape[axis] = std::min(most, shape[axis] - box.start[axis]);
    growing = box.shape[axis] == shape[axis];
    most /= shape[axis];
  }
  return box;
}

void check_box(const Box& box, const Shape& shape) {
  bool inside = box.start.size() == shape.size() && box.shape.size() == shape.size();
  for (std::size_t axis = 0; inside && axis < shape.size(); ++axis) {
    inside = fits(box.start[axis], box.shape[axis], shape[axis]);
  }
  if (!inside) refuse("the box {} is not inside the shape {}", box_text(box), shape_text(shape));
}

void check_tiling(std::vector<const Box*> boxes, const Shape& shape, const NamePiece& name_piece) {
  if (shape.empty() && boxes.size() > 1) refuse("a scalar has {} pieces", boxes.size());
  // Sweeping along one axis compares each box only with the few that it is level with.
  const std::size_t axis = most_divided_axis(boxes, shape.size());
  std::ranges::sort(boxes, {}, [&](const Box* box) { return box->start[axis]; });
  std::uint64_t covered = 0;
  for (auto one = boxes.begin(); one != boxes.end(); ++one) {
    for (auto other = one + 1; other != boxes.end(); ++other) {
      if ((*other)->start[axis] >= end_of(**one, axis)) break;
      if (!intersect(**one, **other)) continue;
      const Shape element = shared_box(**one, **other).start;
      const auto name = [&](const Box* box) {
        return name_piece ? name_piece(*box, element) : box_text(*box);
      };
      refuse("the pieces {} and {} overlap", name(*one), name(*other));
    }
    covered += volume((*one)->shape);
  }
  if (covered != volume(shape)) {
    refuse("the pieces cover {} of {} elements, and none has the one at {}", covered, volume(shape),
           shape_text(find_gap(boxes, shape)));
  }
}

std::optional<Overlap> Overlap::between(const Box& source, const Box& target, DType dtype) {
  if (!intersect(source, target)) return std::nullopt;
  // Everything is in bits until the end.
  Overlap out;
  Place stride{element_bits(dtype), element_bits(dtype)};
  out.run_bytes_ = element_bits(dtype);
  bool contiguous = true;
  for (std::size_t axis = source.shape.size(); axis-- > 0;) {
    const std::uint64_t start = std::max(source.start[axis], target.start[axis]);
    const std::uint64_t length = std::min(end_of(source, axis), end_of(target, axis)) - start;
    out.first_.source += (start - source.start[axis]) * stride.source;
    out.first_.target += (start - target.start[axis]) * stride.target;
    if (contiguous) {
      out.run_bytes_ *= length;
    } else if (length > 1) {
      out.axes_.push_back({length, stride});
      out.run_count_ *= length;
    }
    contiguous = contiguous && length == source.shape[axis] && length == target.shape[axis];
    stride = {stride.source * source.shape[axis], stride.target * target.shape[axis]};
  }
  const auto to_bytes = [&](std::uint64_t& bits) {
    if (bits % 8 != 0) {
      refuse("the box {} would split a byte of {} elements", box_text(target), to_string(dtype));
    }
    bits /= 8;
  };
  for (std::uint64_t* bits : {&out.first_.source, &out.first_.target, &out.run_bytes_}) {
    to_bytes(*bits);
  }
  for (Axis& axis : out.axes_) {
    to_bytes(axis.stride.source);
    to_bytes(axis.stride.target);
  }
  return out;
}

Overlap::Place Overlap::place(std::uint64_t run) const {
  Place at = first_;
  for (const Axis& axis : axes_) {
    const std::uint64_t index = run % axis.length;
    at = {at.source + index * axis.stride.source, at.target + index * axis.stride.target};
    run /= axis.length;
  }
  return at;
}

std::uint64_t Overlap::first_run_after(std::uint64_t source_offset) const {
  std::uint64_t low = 0;
  for (std::uint64_t high = run_count_; low < high;) {
    const std::uint64_t middle = low + (high - low) / 2;
    if (place(middle).source + run_bytes_ > source_offset) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

} // namespace dscheckpoint::format
