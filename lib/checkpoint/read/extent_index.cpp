#include "checkpoint/read/extent_index.hpp"

#include "checkpoint/read/piece_index.hpp"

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
  name_with_dependents(std::move(unvisited), fault);
}

void ExtentIndex::name_indexed(aio::Context& context, const store::Stored& stored,
                               const Extent& lost, Fault& fault) {
  if (lost.size_bytes == 0 || manifest_.index.tilings.empty()) return;
  if (ranges_.empty()) build_index();
  if (!indexed_) indexed_.emplace(manifest_);
  name_with_dependents(indexed_tensors_in(context, stored, *indexed_, lost), fault);
}

void ExtentIndex::name_with_dependents(std::vector<std::size_t> unvisited, Fault& fault) const {
  const std::set<std::string> named_files(fault.files.begin(), fault.files.end());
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
      continue;
    }
    const std::string& path = manifest_.files[owner - manifest_.tensors.size()].path;
    if (!named_files.contains(path)) fault.files.push_back(path);
  }
}

} // namespace dscheckpoint::checkpoint
