// Maps a range of a shard back to the tensors and files that are stored there.
#pragma once

#include "format/tiling.hpp"
#include "store/manifest.hpp"

namespace dscheckpoint::checkpoint {

// The index is built on first use, so a read that meets no fault pays nothing for it.
class ExtentIndex {
public:
  explicit ExtentIndex(const Manifest& manifest) : manifest_(manifest) {}

  // Adds to `fault` the tensors, aliases and files that have bytes in `lost`. It reads nothing, and
  // so passes over the tensors that have a tiling.
  void name_affected(const Extent& lost, Fault& fault);
  // Adds those too. It may read a segment of the PieceIndex of `stored`, which has this manifest.
  void name_indexed(aio::Context& context, const store::Stored& stored, const Extent& lost,
                    Fault& fault);

private:
  struct Range {
    std::uint64_t begin;
    std::uint64_t end;
    std::uint64_t furthest_end; // the largest `end` of this range and those before it
    std::size_t owner;          // a tensor's index, or the tensor count plus a file's index
  };

  void build_index();
  void name_with_dependents(std::vector<std::size_t> unvisited, Fault& fault) const;

  const Manifest& manifest_;
  std::vector<std::vector<Range>> ranges_;             // for each shard, ordered by their beginning
  std::multimap<std::size_t, std::size_t> dependents_; // a tensor's aliases, and files that list it
  std::optional<format::PiecesByRank> indexed_;
};

} // namespace dscheckpoint::checkpoint
