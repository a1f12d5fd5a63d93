// Copying two axes of a strided view at once, which is where a transposition happens.
#pragma once

#include <cstddef>
#include <cstdint>

namespace dscheckpoint {

// An axis of one copy, with its strides in the memory that is read and in that which is written.
struct CopyAxis {
  std::int64_t length;
  std::int64_t from;
  std::int64_t to;
};

struct CopyPlane {
  CopyAxis across; // has the shorter stride on the side that is read
  CopyAxis down;
  std::size_t run_bytes;
  // The view is expected to be in main memory, and the row-major side in the processor's cache.
  bool reads_view;
  CopyAxis repeat{1, 0, 0}; // leads from one plane of this shape to the next
};

// Copies `plane.repeat.length` planes.
void copy_plane(const CopyPlane& plane, const std::byte* from, std::byte* to);

} // namespace dscheckpoint
