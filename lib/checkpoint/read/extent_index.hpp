// Maps a range of a shard back to the tensors and files that are stored there.
#pragma once

#include "dscheckpoint/error.hpp"
#include "dscheckpoint/manifest.hpp"

namespace dscheckpoint::checkpoint {

// The index is built on first use, so a read that meets no fault pays nothing for it.
class ExtentIndex {
public:
  explicit ExtentIndex(const Manifest& manifest) : manifest_(manifest) {}

  // Adds to `fault` the tensors, aliases and files that have bytes in `lost`.
  void name_affected(const Extent& lost, Fault& fault);

private:
  struct Range {
    std::uint64_t begin;
    std::uint64_t end;
    std::uint64_t furthest_end; // the largest `end` of this range and those before it
    std::size_t owner;          // a tensor's index, or the tensor count plus a file's index
  };

  void build_index();

  const Manifest& manifest_;
  std::vector<std::vector<Range>> ranges_;             // for each shard, ordered by their beginning
  std::multimap<std::size_t, std::size_t> dependents_; // a tensor's aliases, and files that list it
};

} // namespace dscheckpoint::checkpoint
