// GGUF, the format of llama.cpp: versions 2 and 3, in either byte order.
#pragma once

#include "interop/import/slab_cache.hpp"
#include "interop/import/source_file.hpp"

namespace dscheckpoint::interop::gguf {

inline constexpr std::string_view magic = "GGUF";
// The metadata that open() adds for quantised tensors: a JSON object from their names to their
// types.
inline constexpr std::string_view types_key = "gguf.tensor_types";

// A quantised tensor is U8, and its last length counts bytes.
struct Tensor {
  std::string name;
  DType dtype = DType::u8;
  Shape shape;              // the outermost first
  std::uint64_t offset = 0; // in the file
  std::uint64_t size_bytes = 0;
  std::string_view quantization; // ggml's name, such as "Q8_0"; empty for plain numbers
};

struct Header {
  bool big_endian = false;
  Metadata metadata;           // the numbers and the short strings
  std::vector<Tensor> tensors; // in the order of their bytes
  // Names a tensor type that we do not know, if there is one. Tensors of such a type are taken to
  // reach to the next tensor, so a truncated one cannot be told from a whole one.
  std::string unknown_type;
};

// Throws ErrorKind::damaged unless each tensor lies in the file, apart from the others.
Header read_header(const Region& file, const Poll& poll);

// All the parts that a name like model-00002-of-00003.gguf stands for, and else only `file`.
std::vector<aio::Path> parts_of(const aio::Path& file);

// Opens the file with its other parts. Refuses a tensor of an unknown type.
Contents open(OpenFiles& files, const aio::Path& file);

} // namespace dscheckpoint::interop::gguf
