// The safetensors header and shard index, to and from structs. No I/O.
#pragma once

#include "dscheckpoint/manifest.hpp"

#include <span>
#include <string_view>

namespace dscheckpoint::safetensors {

inline constexpr std::string_view extension = ".safetensors";
inline constexpr std::size_t prefix_bytes = 8; // the length of the header that follows

struct Entry {
  std::string name;
  DType dtype = DType::u8;
  Shape shape;
  std::uint64_t offset = 0; // from the end of the header
  std::uint64_t size_bytes = 0;
};

struct Header {
  std::vector<Entry> tensors; // in the order of their bytes
  Metadata metadata;
};

// The parsers accept what the safetensors package accepts, and throw ErrorKind::damaged.

// The header's length, given up to a few hundred of the first bytes of the file.
std::uint64_t parse_header_length(std::string_view start, std::uint64_t file_bytes);
// `data_bytes` is what the file holds after the header.
Header parse_header(std::string_view header, std::uint64_t data_bytes);

// Puts the tensors in an order that aligns them and sets their offsets. Returns the bytes that
// precede them in the file.
std::string encode_header(Header& header);

using WeightMap = std::map<std::string, std::string>; // tensor name -> file name

bool is_index_name(std::string_view name); // model.safetensors.index.json, and its variants
WeightMap parse_index(std::string_view source);
std::string encode_index(const WeightMap& weights, std::uint64_t total_bytes);

} // namespace dscheckpoint::safetensors
