// Merging the plans of several ranks, and proving that those of all ranks make one checkpoint.
#pragma once

#include "format/parts.hpp"
#include "format/state/merge.hpp"

#include <set>
#include <unordered_map>

namespace dscheckpoint::format {

// Whatever the ranks disagree on is refused as ErrorKind::usage. A merger is used once.
class PlanMerger {
public:
  // `rank` is the first that the part stands for. Parts come in the order of their ranks, and each
  // manifest has passed check_contents().
  void add(std::uint32_t rank, PlanPart part);
  // Returns the merged part, whose tilings are folded. With `is_whole` it must stand for all ranks:
  // each claim must then have all its holders, and its pieces join the tilings.
  [[nodiscard]] PlanPart take(bool is_whole);

private:
  using BoxKey = std::pair<Shape, Shape>;

  struct Record {
    Tiling grids;
    std::map<BoxKey, Claim> claims;
  };

  std::size_t place_of(std::uint64_t rank, const TensorInfo& tensor);
  void add_claim(std::size_t place, Claim claim);
  void settle_claims(std::size_t place, bool is_whole);

  PlanPart merged_;
  std::unordered_map<std::string, std::size_t> places_;
  std::vector<Record> records_; // one for each tensor
  std::set<std::string> directories_;
  state::StateMerger state_;
  bool has_state_ = false;
};

// Refuses the merged plan of all `rank_count` ranks unless its pieces tile every tensor. It gives
// the plan a segment for each rank, which is empty so far.
void check_plan(Manifest& plan, std::uint32_t rank_count);

} // namespace dscheckpoint::format
