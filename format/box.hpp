// Geometry of the pieces and slices of a tensor.
#pragma once

#include "dscheckpoint/tensor.hpp"

#include <algorithm>
#include <functional>
#include <string>

namespace dscheckpoint::format {

Box whole_box(const Shape& shape);
bool intersect(const Box& one, const Box& other); // whether they share an element
bool holds(const Box& outer, const Box& inner);
// Returns the largest box that starts at element `first` and holds at most `most` elements that are
// contiguous in row-major order.
Box box_from(const Shape& shape, std::uint64_t first, std::uint64_t most);
void check_box(const Box& box, const Shape& shape); // refuses a box that is not inside the shape
// Refuses non-empty boxes that overlap or leave a gap. Each has passed check_box(). If a box
// stands for many pieces, `name_piece` describes the one that holds `element`.
using NamePiece = std::function<std::string(const Box& box, const Shape& element)>;
void check_tiling(std::vector<const Box*> boxes, const Shape& shape,
                  const NamePiece& name_piece = {});
std::string box_text(const Box& box); // "[2, 3] at [4, 0]"

// Where the elements that two boxes share lie in the row-major bytes of each: equal runs of bytes,
// which come in the same order on both sides.
class Overlap {
public:
  // None if they share nothing. Refuses an overlap that would split a byte of a sub-byte dtype.
  static std::optional<Overlap> between(const Box& source, const Box& target, DType dtype);

  [[nodiscard]] std::uint64_t size_bytes() const { return run_bytes_ * run_count_; }

  // Whether any of the source bytes [begin, end) is shared.
  [[nodiscard]] bool touches(std::uint64_t begin, std::uint64_t end) const {
    const std::uint64_t run = first_run_after(begin);
    return run < run_count_ && place(run).source < end;
  }

  // Calls copy(source offset, target offset, size) for what is shared of the bytes [begin, end).
  template <class Copy> void for_each(std::uint64_t begin, std::uint64_t end, Copy&& copy) const {
    for (std::uint64_t run = first_run_after(begin); run < run_count_; ++run) {
      const Place at = place(run);
      if (at.source >= end) return;
      const std::uint64_t from = std::max(begin, at.source);
      copy(from, at.target + (from - at.source), std::min(end, at.source + run_bytes_) - from);
    }
  }

private:
  struct Place {
    std::uint64_t source = 0;
    std::uint64_t target = 0;
  };
  struct Axis {
    std::uint64_t length;
    Place stride;
  };

  [[nodiscard]] Place place(std::uint64_t run) const;
  [[nodiscard]] std::uint64_t first_run_after(std::uint64_t source_offset) const;

  Place first_;
  std::uint64_t run_bytes_ = 0;
  std::uint64_t run_count_ = 1;
  std::vector<Axis> axes_; // innermost first
};

} // namespace dscheckpoint::format
