// The row-major, little-endian bytes of an array that a file holds in some other way.
#pragma once

#include "interop/import/slab_cache.hpp"
#include "interop/region.hpp"

namespace dscheckpoint::interop {

struct ArrayView {
  std::uint64_t element_bytes = 0;
  Shape shape;
  Shape strides;            // in elements; they may be zero, and elements may overlap
  std::uint64_t offset = 0; // in elements

  static ArrayView dense(std::uint64_t element_bytes, const Shape& shape, bool fortran_order);

  // How much of its storage it needs. Throws ErrorKind::damaged if that overflows.
  [[nodiscard]] std::uint64_t reach_bytes() const;
  // Whether its elements fill one range of the storage, with no gap and no overlap.
  [[nodiscard]] bool is_dense() const;

  // The strides that the state tree records, which are dense. A dense view keeps
  // its own, and any other keeps its order of dimensions. Empty if the result is row-major.
  [[nodiscard]] Shape recorded_strides() const;
};

// What is left to do to each number.
struct Recoding {
  DType dtype = DType::u8;
  bool big_endian = false;
  bool conjugate = false;
  bool negate = false;
};

// Throws ErrorKind::damaged if the view reaches past `storage`.
Region row_major(const Region& storage, const ArrayView& view,
                 const std::shared_ptr<SlabCache>& cache);
Region recoded(const Region& elements, const Recoding& recoding);

} // namespace dscheckpoint::interop
