// From a range of a shard back to the tensors and files stored there.
#pragma once

#include "dscheckpoint/error.hpp"
#include "dscheckpoint/manifest.hpp"

namespace dscheckpoint::checkpoint {

// It builds its index when it is first asked, so a read that meets no fault pays nothing.
class ExtentIndex {
public:
  explicit ExtentIndex(const Manifest& manifest) : manifest_(manifest) {}

  // Fills in the fault's tensors, with their aliases, and its files.
  void name_affected(const Extent& lost, Fault& fault);

private:
  struct Range {
    std::uint64_t begin;
    std::uint64_t end;
    std::uint64_t furthest_end; // of this range and those before it
    std::size_t owner;          // a tensor's index, or the tensor count plus a file's
  };

  void build_index();

  const Manifest& manifest_;
  std::vector<std::vector<Range>> ranges_;             // for each shard, ordered by their beginning
  std::multimap<std::size_t, std::size_t> dependents_; // a tensor's aliases, and files that list it
};

} // namespace dscheckpoint::checkpoint
