#include "format/tiling.hpp"

#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/box.hpp"

#include <span>
#include <utility>

namespace dscheckpoint::format {
namespace {

// A grid, seen as `count` copies of a smaller one in a row along one axis.
struct Row {
  std::span<const Repeat> unit; // the repeats of the smaller grid
  std::uint64_t count = 1;
  std::uint64_t rank_step = 0; // unknown while `count` is 1
};

// Any grid is a row of one. If its last repeat runs along `axis`, it is a longer row too.
std::vector<Row> as_rows(const Grid& grid, std::uint64_t axis) {
  std::vector<Row> rows;
  const std::span repeats(grid.repeats);
  if (!repeats.empty() && repeats.back().axis == axis) {
    const Repeat& last = repeats.back();
    rows.push_back({repeats.first(repeats.size() - 1), last.count, last.rank_step});
  }
  rows.push_back({repeats});
  return rows;
}

// Extends `grid` by `next`, which adjoins it along `axis`, if that continues its pattern.
bool extend(Grid& grid, const Grid& next, std::uint64_t axis) {
  if (grid.first.shape != next.first.shape || next.rank < grid.rank) return false;
  for (const Row& one : as_rows(grid, axis)) {
    for (const Row& other : as_rows(next, axis)) {
      const std::uint64_t step = (next.rank - grid.rank) / one.count;
      const auto has_step = [&](const Row& row) { return row.count == 1 || row.rank_step == step; };
      if (grid.rank + one.count * step != next.rank || !has_step(one) || !has_step(other) ||
          !std::ranges::equal(one.unit, other.unit)) {
        continue;
      }
      grid.repeats.resize(one.unit.size());
      grid.repeats.push_back({axis, one.count + other.count, step});
      return true;
    }
  }
  return false;
}

void fold_along(Tiling& tiling, std::size_t axis) {
  struct Placed {
    Box section; // the grid's region, flattened along the axis
    std::uint64_t begin;
    std::uint64_t end;
    Grid* grid;
  };
  std::vector<Placed> placed;
  placed.reserve(tiling.size());
  for (Grid& grid : tiling) {
    Box section = region_of(grid);
    const std::uint64_t begin = std::exchange(section.start[axis], 0);
    const std::uint64_t end = begin + std::exchange(section.shape[axis], 0);
    placed.push_back({std::move(section), begin, end, &grid});
  }
  std::ranges::sort(placed, {}, [](const Placed& each) {
    return std::tie(each.section.start, each.section.shape, each.begin, each.grid->rank);
  });
  Tiling joined;
  const Placed* before = nullptr;
  for (const Placed& each : placed) {
    const bool adjoins =
        before != nullptr && before->end == each.begin && before->section == each.section;
    if (!adjoins || !extend(joined.back(), *each.grid, axis)) {
      joined.push_back(std::move(*each.grid));
    }
    before = &each;
  }
  tiling = std::move(joined);
}

Tiling joined_up(Tiling tiling) {
  for (std::size_t before = SIZE_MAX; tiling.size() > 1 && tiling.size() < before;) {
    before = tiling.size();
    for (std::size_t axis = 0; axis < tiling.front().first.shape.size() && tiling.size() > 1;
         ++axis) {
      const auto is_level = [&](const Grid& grid) {
        return grid.first.start[axis] == tiling.front().first.start[axis];
      };
      if (!std::ranges::all_of(tiling, is_level)) fold_along(tiling, axis);
    }
  }
  return tiling;
}

// `part` is the region that `repeats` fill. It shares an element with `wanted`.
void visit_cells(std::span<const Repeat> repeats, std::uint64_t rank, Box& part, const Box& wanted,
                 const CellVisitor& visit) {
  if (repeats.empty()) return visit(rank, part);
  const auto [axis, count, rank_step] = repeats.back();
  const std::uint64_t start = part.start[axis];
  const std::uint64_t length = part.shape[axis] /= count;
  const std::uint64_t end = wanted.start[axis] + wanted.shape[axis];
  for (std::uint64_t i = (std::max(start, wanted.start[axis]) - start) / length;
       i < count && start + i * length < end; ++i) {
    part.start[axis] = start + i * length;
    visit_cells(repeats.first(repeats.size() - 1), rank + i * rank_step, part, wanted, visit);
  }
  part.start[axis] = start;
  part.shape[axis] *= count;
}

// A repeat, with the distance between its copies.
struct Level {
  Repeat repeat;
  std::uint64_t length;
};

// Adds the cells whose rank is `offset` above that of `cell`. `levels` are ordered by their steps,
// and together can add up to `reach` to a rank.
void add_cells(std::span<const Level> levels, std::uint64_t offset, std::uint64_t reach, Box cell,
               std::vector<Box>& cells) {
  if (offset > reach) return;
  if (levels.empty()) return cells.push_back(std::move(cell));
  const auto [axis, count, step] = levels.back().repeat;
  reach -= (count - 1) * step;
  const std::uint64_t start = cell.start[axis];
  for (std::uint64_t i = offset > reach ? (offset - reach) / step : 0;
       i < count && i * step <= offset; ++i) {
    cell.start[axis] = start + i * levels.back().length;
    add_cells(levels.first(levels.size() - 1), offset - i * step, reach, cell, cells);
  }
}

// `rank` is no lower than the grid's first.
std::vector<Box> cells_of(const Grid& grid, std::uint64_t rank) {
  const std::uint64_t last_rank = last_rank_of(grid);
  if (rank > last_rank) return {};
  std::vector<Level> levels;
  Shape lengths = grid.first.shape;
  for (const Repeat& repeat : grid.repeats) {
    levels.push_back({repeat, lengths[repeat.axis]});
    lengths[repeat.axis] *= repeat.count;
  }
  std::ranges::sort(levels, {}, [](const Level& level) { return level.repeat.rank_step; });
  std::vector<Box> cells;
  add_cells(levels, rank - grid.rank, last_rank - grid.rank, grid.first, cells);
  return cells;
}

} // namespace

Box region_of(const Grid& grid) {
  Box region = grid.first;
  for (const Repeat& repeat : grid.repeats) region.shape[repeat.axis] *= repeat.count;
  return region;
}

std::uint64_t cell_count(const Tiling& tiling) {
  std::uint64_t total = 0;
  for (const Grid& grid : tiling) {
    std::uint64_t count = 1;
    for (const Repeat& repeat : grid.repeats) count *= repeat.count;
    total += count;
  }
  return total;
}

std::uint64_t last_rank_of(const Grid& grid) {
  std::uint64_t rank = grid.rank;
  for (const Repeat& repeat : grid.repeats) rank += (repeat.count - 1) * repeat.rank_step;
  return rank;
}

void check_grid(const Grid& grid, const Shape& shape, std::uint64_t rank_count) {
  check_box(grid.first, shape);
  bool is_possible = grid.rank < rank_count && std::ranges::count(grid.first.shape, 0U) == 0;
  Shape lengths = grid.first.shape;
  std::uint64_t cells = 1;
  for (const auto& [axis, count, rank_step] : grid.repeats) {
    is_possible = is_possible && axis < shape.size() && count >= 2 && rank_step < rank_count &&
                  count <= limits::max_indexed_pieces_per_tensor / cells &&
                  count <= (shape[axis] - grid.first.start[axis]) / lengths[axis];
    if (!is_possible) break;
    lengths[axis] *= count;
    cells *= count;
  }
  if (!is_possible || last_rank_of(grid) >= rank_count) {
    refuse("a grid of pieces is empty, too large, outside the shape, or names an unknown rank");
  }
}

void check_tiles(const Tiling& tiling, const Shape& shape) {
  check_limit("the number of irregular pieces", tiling.size(), limits::max_pieces_per_tensor);
  check_limit("the number of pieces", cell_count(tiling), limits::max_indexed_pieces_per_tensor);
  std::vector<Box> regions;
  regions.reserve(tiling.size());
  std::vector<const Box*> boxes;
  for (const Grid& grid : tiling) boxes.push_back(&regions.emplace_back(region_of(grid)));
  const auto name_piece = [&](const Box& region, const Shape& element) {
    std::string name;
    for_each_cell({tiling[static_cast<std::size_t>(&region - regions.data())]},
                  {element, Shape(element.size(), 1)}, [&](std::uint64_t rank, const Box& cell) {
                    name = text("{} of rank {}", box_text(cell), rank);
                  });
    return name;
  };
  check_tiling(std::move(boxes), shape, name_piece);
}

Tiling folded(Tiling tiling) {
  constexpr std::uint64_t most_refolded_cells = 4096;
  const bool has_patterns = cell_count(tiling) > tiling.size();
  tiling = joined_up(std::move(tiling));
  if (!has_patterns || tiling.size() <= 2 || cell_count(tiling) > most_refolded_cells)
    return tiling;
  // Grids that were folded apart from each other may have patterns that do not continue each other.
  Tiling cells;
  for (const Grid& grid : tiling) {
    Box region = region_of(grid);
    visit_cells(grid.repeats, grid.rank, region, Box(region),
                [&](std::uint64_t rank, const Box& cell) {
                  cells.push_back({cell, rank});
                });
  }
  cells = joined_up(std::move(cells));
  return cells.size() < tiling.size() ? cells : tiling;
}

void for_each_cell(const Tiling& tiling, const Box& wanted, const CellVisitor& visit) {
  Box region;
  for (const Grid& grid : tiling) {
    region = grid.first; // unlike region_of(), this reuses the memory
    for (const Repeat& repeat : grid.repeats) region.shape[repeat.axis] *= repeat.count;
    if (intersect(region, wanted)) visit_cells(grid.repeats, grid.rank, region, wanted, visit);
  }
}

PiecesByRank::PiecesByRank(const Manifest& manifest) {
  for (const Tiling& tiling : manifest.index.tilings) {
    std::vector<Entry>& entries = tilings_.emplace_back().entries;
    for (const Grid& grid : tiling) entries.push_back({&grid, 0});
    std::ranges::sort(entries, {}, [](const Entry& entry) { return entry.grid->rank; });
    std::uint64_t furthest = 0;
    for (Entry& entry : entries) {
      entry.furthest_rank = furthest = std::max(furthest, last_rank_of(*entry.grid));
    }
  }
  for (std::size_t index = 0; index < manifest.tensors.size(); ++index) {
    if (const auto tiling = manifest.tensors[index].tiling)
      tilings_[*tiling].tensors.push_back(index);
  }
}

void PiecesByRank::for_each(std::uint64_t rank,
                            const std::function<void(std::size_t, const Box&)>& visit) const {
  for (const auto& [entries, tensors] : tilings_) {
    for (auto entry = std::ranges::lower_bound(entries, rank, {}, &Entry::furthest_rank);
         entry != entries.end() && entry->grid->rank <= rank; ++entry) {
      for (const Box& cell : cells_of(*entry->grid, rank)) {
        for (const std::size_t tensor : tensors) visit(tensor, cell);
      }
    }
  }
}

} // namespace dscheckpoint::format
