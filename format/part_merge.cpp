#include "format/part_merge.hpp"

#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/box.hpp"
#include "format/manifest.hpp"
#include "format/segment.hpp"

#include <set>

namespace dscheckpoint::format {

Part part_of(Part own, bool is_indexed) {
  Manifest& written = own.manifest;
  std::vector<TensorInfo> tensors = std::exchange(written.tensors, {});
  std::vector<std::optional<std::size_t>> places(tensors.size());
  const auto keep = [&](std::size_t index) {
    if (!places[index]) {
      places[index] = written.tensors.size();
      written.tensors.push_back(std::move(tensors[index]));
    }
    return places[index].value();
  };
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    TensorInfo& tensor = tensors[index];
    tensor.alias_of.reset();
    std::erase_if(tensor.pieces, [&](const Piece& piece) {
      return is_indexed && format::is_indexed(tensor, piece);
    });
    if (!tensor.pieces.empty()) keep(index);
  }
  for (FileInfo& file : written.files) {
    for (std::size_t& index : file.tensors) index = keep(index);
  }
  written.metadata.clear();
  written.directories.clear();
  written.state.clear();
  return own;
}

PartMerger::PartMerger(Manifest plan) : merged_{std::move(plan)} {
  merged_.manifest.id.clear();
  merged_.manifest.index.segments.clear();
  for (const TensorInfo& tensor : merged_.manifest.tensors) {
    places_.emplace(tensor.name, places_.size());
  }
}

void PartMerger::add(std::uint32_t rank, Part part) {
  Manifest& all = merged_.manifest;
  Manifest& own = part.manifest;
  if (all.id.empty()) {
    std::tie(all.id, all.created, all.writer, all.run) =
        std::tie(own.id, own.created, own.writer, own.run);
  }
  if (own.id != all.id) refuse("the part of rank {} belongs to another save", rank);
  merged_.reused_bytes += part.reused_bytes;

  const auto renumber = [first = all.shards.size()](std::vector<Extent>& extents) {
    for (Extent& extent : extents) extent.shard += first;
  };
  for (ShardInfo& shard : own.shards) all.shards.push_back(std::move(shard));
  renumber(own.index.segments);
  std::ranges::copy(own.index.segments, std::back_inserter(all.index.segments));
  std::vector<std::size_t> places;
  for (TensorInfo& tensor : own.tensors) {
    const auto [found, is_new] = places_.try_emplace(tensor.name, all.tensors.size());
    if (is_new) all.tensors.push_back({tensor.name, tensor.dtype, tensor.shape});
    TensorInfo& known = all.tensors[places.emplace_back(found->second)];
    if (!tensor.pieces.empty() && (known.tiling || known.alias_of)) {
      refuse("rank {} has not written tensor {} as it had planned", rank, quote(tensor.name));
    }
    for (Piece& piece : tensor.pieces) {
      renumber(piece.data);
      if (!piece.box) piece.box = whole_box(tensor.shape);
      known.pieces.push_back(std::move(piece));
    }
  }
  for (FileInfo& file : own.files) {
    renumber(file.data);
    for (std::size_t& tensor : file.tensors) tensor = places[tensor];
    all.files.push_back(std::move(file));
  }
}

Part PartMerger::finish(bool has_twins) {
  Manifest& manifest = merged_.manifest;
  for (TensorInfo& tensor : manifest.tensors) {
    if (tensor.alias_of || tensor.tiling) continue;
    std::set<std::pair<Shape, Shape>> boxes;
    std::erase_if(tensor.pieces, [&](const Piece& piece) {
      const Box& box = piece.box.value();
      return has_twins && !boxes.emplace(box.start, box.shape).second;
    });
    if (byte_size(tensor.dtype, tensor.shape) == 0) tensor.pieces.assign(1, {});
    if (tensor.pieces.size() == 1 && tensor.pieces.front().box == whole_box(tensor.shape)) {
      tensor.pieces.front().box.reset();
    }
  }
  check_limit("the shard count", manifest.shards.size(), limits::max_shards);
  amending([&] { check_contents(manifest); },
           [](Fault& fault) { fault.cause = "with the parts of all ranks, " + fault.cause; });
  check_extents(manifest);
  return take();
}

} // namespace dscheckpoint::format
