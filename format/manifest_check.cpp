// The rules that a manifest obeys, the same when it is written and when it is read.
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "format/box.hpp"
#include "format/checksum.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/sealed.hpp"
#include "format/segment.hpp"
#include "format/shard.hpp"
#include "format/tiling.hpp"
#include "format/xor_parity.hpp"

#include <unordered_set>

namespace dscheckpoint {
namespace {

using NameSet = std::unordered_set<std::string_view>;

std::uint64_t add_size(std::uint64_t total, std::uint64_t size) {
  if (!fits(total, size, limits::max_total_bytes)) refuse("the sizes add up to more than 2^60");
  return total + size;
}

std::uint64_t total_size(const std::vector<Extent>& extents) {
  std::uint64_t total = 0;
  for (const Extent& extent : extents) total = add_size(total, extent.size_bytes);
  return total;
}

void check_metadata(const Metadata& metadata) {
  for (const auto& [key, value] : metadata) {
    if (!is_utf8(key) || !is_utf8(value)) refuse("the metadata {} is not UTF-8", quote(key));
  }
}

void check_pieces(const TensorInfo& tensor, format::Coverage coverage) {
  if (tensor.pieces.size() == 1 && !tensor.pieces.front().box) return;
  check_limit("the number of pieces", tensor.pieces.size(), limits::max_pieces_per_tensor);
  const Box whole = format::whole_box(tensor.shape);
  std::vector<const Box*> filled;
  for (const Piece& piece : tensor.pieces) {
    if (!piece.box) refuse("the name is used twice");
    format::check_box(*piece.box, tensor.shape);
    // Finding the overlap refuses a piece that could not be put back without splitting a byte.
    if (byte_size(tensor.dtype, piece.box->shape) > 0 &&
        format::Overlap::between(*piece.box, whole, tensor.dtype)) {
      filled.push_back(&*piece.box);
    }
  }
  if (coverage == format::Coverage::whole) format::check_tiling(std::move(filled), tensor.shape);
}

// Checks each tiling once, against the first tensor that has it. `shapes` remembers those.
void check_tiling_of(const Manifest& manifest, const TensorInfo& tensor, format::Coverage coverage,
                     std::vector<const Shape*>& shapes) {
  const std::size_t index = tensor.tiling.value();
  if (index >= shapes.size()) refuse("there is no tiling {}", index);
  if (const Shape* known = std::exchange(shapes[index], &tensor.shape)) {
    if (*known != tensor.shape) refuse("its tiling is that of a tensor of another shape");
    return;
  }
  const bool is_whole = coverage == format::Coverage::whole;
  const std::uint64_t rank_count =
      is_whole ? manifest.index.segments.size() : limits::max_group_size;
  const Tiling& tiling = manifest.index.tilings[index];
  for (const Grid& grid : tiling) format::check_grid(grid, tensor.shape, rank_count);
  if (is_whole) format::check_tiles(tiling, tensor.shape);
}

void check_tensor(const Manifest& manifest, const TensorInfo& tensor, format::Coverage coverage,
                  std::vector<const Shape*>& tiled_shapes) {
  check_limit("the length of the name", tensor.name.size(), limits::max_name_bytes);
  if (!is_utf8(tensor.name)) refuse("the name is not UTF-8");
  byte_size(tensor.dtype, tensor.shape);
  if (tensor.tiling) return check_tiling_of(manifest, tensor, coverage, tiled_shapes);
  if (!tensor.alias_of) return check_pieces(tensor, coverage);
  if (*tensor.alias_of >= manifest.tensors.size()) refuse("it is an alias of no tensor");
  const TensorInfo& target = manifest.tensors[*tensor.alias_of];
  if (target.alias_of) refuse("it is an alias of an alias");
  if (target.dtype != tensor.dtype || target.shape != tensor.shape) {
    refuse("its dtype or shape differs from that of {}, its original", quote(target.name));
  }
}

void check_paths(const Manifest& manifest) {
  NameSet paths;
  const auto add = [&](std::string_view path) {
    format::check_stored_path(path);
    if (!paths.insert(path).second) refuse("the path {} is used twice", quote(path));
  };
  for (const FileInfo& file : manifest.files) {
    add(file.path);
    if (file.sealed && !format::is_in_place(manifest)) format::check_sealed_path(file.path);
  }
  const NameSet files = paths;
  for (const std::string& directory : manifest.directories) add(directory);
  for (const std::string_view path : paths) {
    for (std::size_t end = path.find('/'); end != path.npos; end = path.find('/', end + 1)) {
      if (files.contains(path.substr(0, end))) {
        refuse("{} is both a file and a folder", quote(path.substr(0, end)));
      }
    }
  }
}

void check_shards(const Manifest& manifest) {
  NameSet names;
  std::uint64_t total = 0;
  for (const ShardInfo& shard : manifest.shards) {
    if (!format::shard_number(shard.name) || !shard.name.starts_with(manifest.id) ||
        !names.insert(shard.name).second) {
      refuse("{} is not a new name for a shard of this checkpoint", quote(shard.name));
    }
    check_limit("a shard's block count", shard.block_count, limits::max_blocks_per_shard);
    const std::uint64_t frame = format::shard_header_bytes + format::table_bytes(shard.block_count);
    if (shard.size_bytes % limits::page_bytes != 0 ||
        shard.size_bytes < frame + shard.block_count * limits::page_bytes ||
        shard.size_bytes > frame + shard.block_count * limits::max_block_bytes) {
      refuse("the size of {} does not suit its block count", shard.name);
    }
    total = add_size(total, shard.size_bytes);
  }
}

void check_extent_list(const Manifest& manifest, const std::vector<Extent>& extents) {
  for (const Extent& extent : extents) {
    if (extent.shard >= manifest.shards.size() || extent.size_bytes == 0 ||
        !fits(extent.offset, extent.size_bytes,
              manifest.shards[extent.shard].block_count * limits::max_block_bytes)) {
      refuse("an extent is empty or lies outside the shards");
    }
  }
}

void check_segments(const Manifest& manifest) {
  std::uint64_t first_free_shard = 0;
  for (const Extent& segment : manifest.index.segments) {
    if (segment.size_bytes == 0) continue;
    check_extent_list(manifest, {segment});
    check_limit("the size of a segment of the index", segment.size_bytes,
                limits::max_manifest_bytes);
    if (segment.shard < first_free_shard || manifest.shards[segment.shard].sealed ||
        segment.size_bytes % format::segment_entry_bytes != 0) {
      refuse("a segment of the index is out of order, or is no list of entries");
    }
    first_free_shard = segment.shard + 1;
  }
  if (first_free_shard == 0 && !manifest.index.segments.empty() &&
      !manifest.index.tilings.empty()) {
    refuse("the index has no segment");
  }
}

} // namespace

std::uint64_t content_bytes(const Manifest& manifest) {
  std::uint64_t total = 0;
  const bool in_files = format::is_in_place(manifest); // whose data then covers the tensors
  for (const TensorInfo& tensor : manifest.tensors) {
    if (!tensor.alias_of && !in_files)
      total = add_size(total, byte_size(tensor.dtype, tensor.shape));
  }
  for (const FileInfo& file : manifest.files) {
    total = add_size(total, file.checksum ? file.size_bytes : total_size(file.data));
  }
  return total;
}

void format::check_contents(const Manifest& manifest, Coverage coverage) {
  check_limit("the tensor count", manifest.tensors.size(), limits::max_tensors);
  check_limit("the file count", manifest.files.size(), limits::max_files);
  check_limit("the folder count", manifest.directories.size(), limits::max_files);
  check_metadata(manifest.metadata);
  NameSet names(manifest.tensors.size());
  std::vector<const Shape*> tiled_shapes(manifest.index.tilings.size());
  for (const TensorInfo& tensor : manifest.tensors) {
    about_tensor(tensor.name, [&] {
      if (!names.insert(tensor.name).second) refuse("the name is used twice");
      check_tensor(manifest, tensor, coverage, tiled_shapes);
    });
  }
  if (std::ranges::count(tiled_shapes, nullptr) > 0) refuse("a tiling belongs to no tensor");
  if (!tiled_shapes.empty() && is_in_place(manifest)) refuse("a seal cannot have an index");
  check_paths(manifest);
  for (const FileInfo& file : manifest.files) {
    check_metadata(file.metadata);
    for (const std::size_t index : file.tensors) {
      if (index >= manifest.tensors.size()) refuse("{} lists no tensor", quote(file.path));
    }
  }
  content_bytes(manifest);
}

void format::check_piece_extents(const Manifest& manifest, const std::vector<Extent>& extents,
                                 std::uint64_t size_bytes) {
  check_extent_list(manifest, extents);
  if (total_size(extents) != size_bytes) refuse("its extents do not add up to its size");
}

void format::check_extents(const Manifest& manifest) {
  if (!from_hex(manifest.id)) refuse("the id is not 32 hex digits");
  check_shards(manifest);
  check_segments(manifest);
  for (const TensorInfo& tensor : manifest.tensors) {
    about_tensor(tensor.name, [&] {
      for (const Piece& piece : tensor.pieces) {
        const Shape& shape = piece.box ? piece.box->shape : tensor.shape;
        check_piece_extents(manifest, piece.data, byte_size(tensor.dtype, shape));
      }
    });
  }
  for (const FileInfo& file : manifest.files) {
    check_extent_list(manifest, file.data);
    if (is_small(file) && file.data.empty()) continue;
    std::uint64_t size = total_size(file.data);
    for (const std::size_t index : file.tensors) {
      size =
          add_size(size, byte_size(manifest.tensors[index].dtype, manifest.tensors[index].shape));
    }
    if (size != file.size_bytes) refuse("the parts of {} do not add up", quote(file.path));
  }
  check_sealed_parts(manifest);
  check_xor_parity(manifest);
}

} // namespace dscheckpoint
