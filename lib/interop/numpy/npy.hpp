// The header of a .npy file, to and from a struct.
#pragma once

#include "interop/numpy/numpy_type.hpp"
#include "interop/region.hpp"

namespace dscheckpoint::numpy {

inline constexpr std::string_view magic = "\x93NUMPY";
inline constexpr std::string_view array_extension = ".npy";
inline constexpr std::string_view archive_extension = ".npz";

struct Header {
  Type type;
  Shape shape;
  bool fortran_order = false;
  std::uint64_t data_offset = 0;
  std::uint64_t data_bytes = 0; // 0 for an array of objects, which is a pickle
};

// Reads the header that `file` starts with. Throws ErrorKind::damaged, also if the data is cut off.
Header read_header(const interop::Region& file);
// The same without looking for the data.
Header read_header_alone(const interop::Region& file);

// Checks all the arrays of a file, for np.save can append one to another. Returns their count.
std::uint64_t check_arrays(const interop::Region& file, const std::function<void()>& poll = {});

// `descr` is a Python literal.
std::string encode_header(std::string_view descr, const Shape& shape);
std::string string_literal(std::string_view value);
std::string tuple_literal(const std::vector<std::string>& items);

} // namespace dscheckpoint::numpy
