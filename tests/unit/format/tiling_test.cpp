// Folding pieces into grids, and finding them again.
#include "format/box.hpp"
#include "format/tiling.hpp"
#include "store/note_board.hpp"
#include "unit/common.hpp"

#include <random>

namespace dscheckpoint::testing {
namespace {

using CellSet = std::multiset<std::tuple<std::uint64_t, Shape, Shape>>;
using BoxesOf = std::function<std::vector<Box>(std::uint64_t rank)>;

// Folds as a group does: each rank folds its own pieces with what its children have folded.
Tiling folded_up_the_tree(std::uint32_t rank, std::uint32_t size, const BoxesOf& boxes_of) {
  Tiling grids;
  for (const Box& box : boxes_of(rank)) grids.push_back({box, rank});
  for (const std::uint32_t child : store::Call{rank, size}.children()) {
    for (Grid& grid : folded_up_the_tree(child, size, boxes_of)) grids.push_back(std::move(grid));
  }
  return format::folded(std::move(grids));
}

// Returns the number of grids, after checking that both ways to search them find the given pieces.
std::size_t count_grids(std::uint32_t size, const Shape& shape, const BoxesOf& boxes_of) {
  const Manifest manifest{.tensors = {{"w", DType::u8, shape, {}, {}, 0}},
                          .index = {{folded_up_the_tree(0, size, boxes_of)}}};
  const Tiling& tiling = manifest.index.tilings[0];
  for (const Grid& grid : tiling) format::check_grid(grid, shape, size);
  format::check_tiles(tiling, shape);
  Box middle = format::whole_box(shape);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    middle.start[axis] = shape[axis] / 3;
    middle.shape[axis] = (shape[axis] + 1) / 2;
  }
  CellSet given;
  CellSet given_in_middle;
  CellSet by_rank;
  CellSet by_box;
  const format::PiecesByRank pieces(manifest);
  for (std::uint64_t rank = 0; rank < size; ++rank) {
    for (const Box& box : boxes_of(rank)) {
      given.emplace(rank, box.start, box.shape);
      if (format::intersect(box, middle)) given_in_middle.emplace(rank, box.start, box.shape);
    }
    pieces.for_each(rank, [&](std::size_t /*tensor*/, const Box& cell) {
      by_rank.emplace(rank, cell.start, cell.shape);
    });
  }
  format::for_each_cell(tiling, middle, [&](std::uint64_t rank, const Box& cell) {
    by_box.emplace(rank, cell.start, cell.shape);
  });
  CHECK((by_rank == given && by_box == given_in_middle));
  CHECK(format::cell_count(tiling) == given.size());
  return tiling.size();
}

TEST_CASE("Regular sharding folds into a few grids", "[index]") {
  using Boxes = std::vector<Box>;
  constexpr std::uint32_t size = 2400;
  // As torch.chunk cuts: one short piece, and none for the last ranks.
  CHECK(count_grids(size, {7000, 5}, [](std::uint64_t rank) {
          const std::uint64_t start = 3 * rank;
          return start >= 7000 ? Boxes{} : Boxes{{{start, 0}, {start == 6999 ? 1U : 3U, 5}}};
        }) == 2);
  for (const std::uint64_t inner : {8U, 6U, 100U}) {
    CAPTURE(inner);
    const std::uint64_t outer = size / inner;
    CHECK(count_grids(size, {2 * outer, 3 * inner}, [&](std::uint64_t rank) {
            return Boxes{{{2 * (rank / inner), 3 * (rank % inner)}, {2, 3}}};
          }) == 1);
    // Both axes of the mesh cut the rows, as FSDP does on top of tensor parallelism.
    CHECK(count_grids(size, {size}, [&](std::uint64_t rank) {
            return Boxes{{{rank % inner * outer + rank / inner}, {1}}};
          }) <= inner);
  }
  // Each rank has a piece of each of three fused matrices.
  CHECK(count_grids(size, {3 * size}, [](std::uint64_t rank) {
          return Boxes{{{rank}, {1}}, {{size + rank}, {1}}, {{2 * size + rank}, {1}}};
        }) == 1);
}

TEST_CASE("Folding keeps every piece of any layout with its rank", "[index]") {
  std::mt19937_64 chance(1); // NOLINT(cert-msc*)
  for (int trial = 0; trial < 200; ++trial) {
    const auto size = static_cast<std::uint32_t>(1 + chance() % 70);
    const Shape shape{1 + chance() % 12, 1 + chance() % 9, 1 + chance() % 3};
    const Shape steps{chance() % 4, chance() % 40, chance() % 3};
    std::vector<std::vector<Box>> boxes(size);
    for (std::uint64_t first = 0; first < shape[0] * shape[1] * shape[2];) {
      const Box box = format::box_from(shape, first, chance() % 8 == 0 ? 4 : 1);
      const std::uint64_t rank =
          box.start[0] * steps[0] + box.start[1] * steps[1] + box.start[2] * steps[2];
      boxes[(chance() % 16 == 0 ? chance() : rank) % size].push_back(box);
      first += byte_size(DType::u8, box.shape);
    }
    count_grids(size, shape, [&](std::uint64_t rank) { return boxes[rank]; });
  }
}

TEST_CASE("The tree of a group reaches each rank once, in order", "[index]") {
  for (const std::uint32_t size : {1U, 2U, 32U, 33U, 1024U, 40'000U}) {
    std::uint32_t next = 0;
    bool is_sound = true;
    const std::function<void(std::uint32_t)> visit = [&](std::uint32_t rank) {
      const std::vector<std::uint32_t> children = store::Call{rank, size}.children();
      is_sound = is_sound && rank == next++ && children.size() < 128;
      for (const std::uint32_t child : children) {
        is_sound = is_sound && store::Call{child, size}.parent() == rank;
        visit(child);
      }
    };
    visit(0);
    CHECK((is_sound && next == size));
  }
}

} // namespace
} // namespace dscheckpoint::testing
