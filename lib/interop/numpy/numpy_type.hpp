// NumPy's dtypes, and how the arrays of each are stored. docs/state.md gives the rules.
#pragma once

#include "interop/torch/pickle.hpp"

namespace dscheckpoint::numpy {

struct Type {
  std::string node; // the state tree's DTYPE, as JSON
  std::uint64_t item_bytes = 0;
  std::optional<DType> stored; // none: as bytes, with the item size as one more dimension
  bool big_endian = false;     // of a `stored` type; the others keep their order
  bool has_objects = false;    // the array is pickled, and has no item size
};

// Both throw ErrorKind::damaged, or ErrorKind::usage for a dtype that is not NumPy's own.
Type from_descr(const pickle::Value& descr); // as in the header of a .npy file
Type from_pickle(const pickle::Value& dtype);

// The descr of a stored dtype, such as "<f4". None if NumPy lacks it.
std::optional<std::string> descr_of(DType dtype);

// The size of an array. Throws if it is over a limit.
std::uint64_t array_bytes(const Type& type, const Shape& shape);

} // namespace dscheckpoint::numpy
