// Merging what the ranks of a group have written, and making the checkpoint's manifest from that.
#pragma once

#include "format/parts.hpp"

#include <unordered_map>

namespace dscheckpoint::format {

// Takes out of one rank's manifest what the plan has already, and with `is_indexed` the pieces that
// are in the rank's segment.
Part part_of(Part own, bool is_indexed);

// A merger is used once.
class PartMerger {
public:
  // Rank 0 starts from the group's plan, with the tilings that the checkpoint keeps. The other
  // ranks start from nothing.
  explicit PartMerger(Manifest plan = {});

  // Parts come in the order of their ranks. The first gives the fields that describe the save. Each
  // has passed check_contents() and check_extents().
  void add(std::uint32_t rank, Part part);
  [[nodiscard]] Part take() { return std::move(merged_); }
  // For rank 0. The result has passed those checks as a whole. `has_twins` says that the plan has
  // let several ranks write equal replicas of one piece.
  [[nodiscard]] Part finish(bool has_twins);

private:
  Part merged_;
  std::unordered_map<std::string, std::size_t> places_;
};

} // namespace dscheckpoint::format
