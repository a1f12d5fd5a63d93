#include "checkpoint/read/extent_index.hpp"

#include <algorithm>
#include <set>

namespace dscheckpoint::checkpoint {

void ExtentIndex::build_index() {
  ranges_.resize(manifest_.shards.size());
  std::size_t owner = 0;
  const auto add = [&](const std::vector<Extent>& extents) {
    for (const Extent& extent : extents) {
      ranges_[extent.shard].push_back({extent.offset, extent.offset + extent.size_bytes, 0, owner});
    }
  };
  for (const TensorInfo& tensor : manifest_.tensors) {
    for (const Piece& piece : tensor.pieces) add(piece.data);
    if (tensor.alias_of) dependents_.emplace(*tensor.alias_of, owner);
    ++owner;
  }
  for (const FileInfo& file : manifest_.files) {
    add(file.data);
    for (const std::size_t tensor : file.tensors) dependents_.emplace(tensor, owner);
    ++owner;
  }
  for (std::vector<Range>& ranges : ranges_) {
    std::ranges::sort(ranges, {}, &Range::begin);
    std::uint64_t furthest = 0;
    for (Range& range : ranges) range.furthest_end = furthest = std::max(furthest, range.end);
  }
}

void ExtentIndex::name_affected(const Extent& lost, Fault& fault) {
  if (lost.size_bytes == 0) return;
  if (ranges_.empty()) build_index();
  const std::vector<Range>& ranges = ranges_[lost.shard];
  std::vector<std::size_t> unvisited;
  for (auto range = std::ranges::upper_bound(ranges, lost.offset, {}, &Range::furthest_end);
       range != ranges.end() && range->begin < lost.offset + lost.size_bytes; ++range) {
    if (range->end > lost.offset) unvisited.push_back(range->owner);
  }
  std::set<std::size_t> affected;
  while (!unvisited.empty()) {
    const std::size_t owner = unvisited.back();
    unvisited.pop_back();
    if (!affected.insert(owner).second) continue;
    const auto [first, last] = dependents_.equal_range(owner);
    for (auto dependent = first; dependent != last; ++dependent) {
      unvisited.push_back(dependent->second);
    }
  }
  for (const std::size_t owner : affected) {
    if (owner < manifest_.tensors.size()) {
      fault.tensors.push_back(manifest_.tensors[owner].name);
    } else {
      fault.files.push_back(manifest_.files[owner - manifest_.tensors.size()].path);
    }
  }
}

} // namespace dscheckpoint::checkpoint
