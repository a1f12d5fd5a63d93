#include "format/index_json.hpp"

#include "format/manifest_values.hpp"

#include <array>

namespace dscheckpoint::format {
namespace {

Grid read_grid(const json::Value& entry) {
  const std::vector<json::Value> fields = entry.elements();
  if (fields.size() < 3) malformed("a grid must be [rank, start, shape, repeat...]");
  Grid grid{{read_shape(fields[1]), read_shape(fields[2])}, fields[0].whole()};
  for (const json::Value& field : std::span(fields).subspan(3)) {
    if (field.size() != 3) malformed("a repeat must be [axis, count, rank step]");
    const Shape numbers = read_shape(field);
    grid.repeats.push_back({numbers[0], numbers[1], numbers[2]});
  }
  return grid;
}

Extent read_segment(const json::Value& entry) {
  return entry.size() == 0 ? Extent{} : read_extent(entry);
}

} // namespace

void write_tiling(json::Writer& out, const Tiling& tiling) {
  out.begin_array();
  for (const Grid& grid : tiling) {
    out.begin_array().whole(grid.rank).wholes(grid.first.start).wholes(grid.first.shape);
    for (const Repeat& repeat : grid.repeats) {
      out.wholes(std::array{repeat.axis, repeat.count, repeat.rank_step});
    }
    out.end_array();
  }
  out.end_array();
}

Tiling read_tiling(const json::Value& list) {
  return read_list(list, "the number of irregular pieces", limits::max_indexed_pieces_per_tensor,
                   read_grid);
}

void write_index(json::Writer& out, const PieceIndex& index) {
  out.begin_object().key("tilings").begin_array();
  for (const Tiling& tiling : index.tilings) write_tiling(out.new_line(), tiling);
  out.end_array().new_line().key("segments").begin_array();
  for (const Extent& segment : index.segments) {
    const std::array fields{segment.shard, segment.offset, segment.size_bytes};
    out.wholes(std::span(fields).first(segment.size_bytes == 0 ? 0 : fields.size()));
  }
  out.end_array().end_object();
}

PieceIndex read_index(const json::Value& object) {
  return {
      read_list(object.at("tilings"), "the number of tilings", limits::max_tensors, read_tiling),
      read_list(object.at("segments"), "the number of ranks", limits::max_group_size,
                read_segment)};
}

} // namespace dscheckpoint::format
