// The rules that a manifest obeys, the same when it is written and when it is read.
#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "format/box.hpp"
#include "format/checksum.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/sealed.hpp"
#include "format/shard.hpp"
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

void check_tensor(const Manifest& manifest, const TensorInfo& tensor, format::Coverage coverage) {
  check_limit("the length of the name", tensor.name.size(), limits::max_name_bytes);
  if (!is_utf8(tensor.name)) refuse("the name is not UTF-8");
  byte_size(tensor.dtype, tensor.shape);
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
  for (const TensorInfo& tensor : manifest.tensors) {
    about_tensor(tensor.name, [&] {
      if (!names.insert(tensor.name).second) refuse("the name is used twice");
      check_tensor(manifest, tensor, coverage);
    });
  }
  check_paths(manifest);
  for (const FileInfo& file : manifest.files) {
    check_metadata(file.metadata);
    for (const std::size_t index : file.tensors) {
      if (index >= manifest.tensors.size()) refuse("{} lists no tensor", quote(file.path));
    }
  }
  content_bytes(manifest);
}

void format::check_extents(const Manifest& manifest) {
  if (!from_hex(manifest.id)) refuse("the id is not 32 hex digits");
  check_shards(manifest);
  for (const TensorInfo& tensor : manifest.tensors) {
    about_tensor(tensor.name, [&] {
      for (const Piece& piece : tensor.pieces) {
        check_extent_list(manifest, piece.data);
        const Shape& shape = piece.box ? piece.box->shape : tensor.shape;
        if (total_size(piece.data) != byte_size(tensor.dtype, shape)) {
          refuse("its extents do not add up to its size");
        }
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
