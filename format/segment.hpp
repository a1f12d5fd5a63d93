// A segment of the piece index: the binary list in which one rank says where its pieces lie.
#pragma once

#include "dscheckpoint/manifest.hpp"

#include <string_view>

namespace dscheckpoint::format {

inline constexpr std::string_view index_feature = "piece-index";
inline constexpr std::size_t segment_entry_bytes = 32;

// Whether an indexed checkpoint keeps the piece in a segment. The manifest lists whole tensors.
inline bool is_indexed(const TensorInfo& tensor, const Piece& piece) {
  return piece.box && piece.box->shape != tensor.shape;
}

// These two are for one rank's manifest, which lists all its pieces. `shard` is the index of the
// shard that will hold the segment, and none of the pieces lies in a later one.
std::uint64_t segment_bytes(const std::vector<TensorInfo>& tensors);
std::string encode_segment(const std::vector<TensorInfo>& tensors, std::uint64_t shard);

// Returns the extents of the piece `cell` of `tensor`. `segment` is that of `rank`. Throws
// ErrorKind::damaged unless they are there, add up to the piece, and lie within shards.
std::vector<Extent> find_in_segment(std::string_view segment, const Manifest& manifest,
                                    std::uint64_t rank, const TensorInfo& tensor, const Box& cell);

} // namespace dscheckpoint::format
