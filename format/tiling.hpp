// The geometry of grids, in which an indexed manifest says which rank has written which piece.
#pragma once

#include "dscheckpoint/manifest.hpp"

namespace dscheckpoint::format {

// These take grids that have passed check_grid().
Box region_of(const Grid& grid); // the box that its cells fill
std::uint64_t cell_count(const Tiling& tiling);
std::uint64_t last_rank_of(const Grid& grid);

// Refuses a grid that is not inside `shape`, has an empty cell, or names a rank of `rank_count` or
// more.
void check_grid(const Grid& grid, const Shape& shape, std::uint64_t rank_count);
// Refuses grids that overlap or leave a gap, and a tiling over the limits.
void check_tiles(const Tiling& tiling, const Shape& shape);

// Joins neighbouring grids that continue one pattern. The cells and their ranks stay the same.
// Regular sharding along any number of axes folds into a few grids, however many ranks there are.
Tiling folded(Tiling tiling);

// Calls `visit` for each cell that shares an element with `wanted`.
using CellVisitor = std::function<void(std::uint64_t rank, const Box& cell)>;
void for_each_cell(const Tiling& tiling, const Box& wanted, const CellVisitor& visit);

// Finds the indexed pieces of one rank without visiting those of the others. It borrows the
// manifest, which has passed check_contents().
class PiecesByRank {
public:
  explicit PiecesByRank(const Manifest& manifest);

  void for_each(std::uint64_t rank,
                const std::function<void(std::size_t tensor, const Box& cell)>& visit) const;

private:
  struct Entry {
    const Grid* grid;
    std::uint64_t furthest_rank; // the largest rank in this grid and in those before it
  };
  struct SharedTiling {
    std::vector<Entry> entries; // ordered by their first ranks
    std::vector<std::size_t> tensors;
  };
  std::vector<SharedTiling> tilings_;
};

} // namespace dscheckpoint::format
