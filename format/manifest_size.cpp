#include "format/manifest_size.hpp"

#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/tiling.hpp"

#include <algorithm>

namespace dscheckpoint::format {

// The constants count the keys, the values and the punctuation that manifest_json.cpp writes.

void ManifestSize::add(const ManifestSize& other) {
  values += other.values;
  bytes += other.bytes;
  shards += other.shards;
  files += other.files;
}

void ManifestSize::add_shards(std::uint64_t count, bool with_parity) {
  add({count * (with_parity ? 17 : 9), count * (with_parity ? 215 : 130), count});
}

void ManifestSize::add_files(const std::vector<FileInfo>& entries) {
  for (const FileInfo& file : entries) {
    add({7 + file.tensors.size(), 30 + file.path.size() + 2 * file.tensors.size(), 0, 1});
  }
}

void ManifestSize::add_notes(const Manifest& manifest) {
  for (const auto& [key, value] : manifest.metadata) add({2, 6 + key.size() + value.size()});
  for (const std::string& path : manifest.directories) add({1, 3 + path.size()});
  add({manifest.state.size() / 2, manifest.state.size()});
}

void ManifestSize::add_tensors(const Manifest& manifest, bool is_indexed) {
  const std::vector<Tiling>& tilings = manifest.index.tilings;
  for (const TensorInfo& tensor : manifest.tensors) {
    const std::uint64_t rank = tensor.shape.size();
    add({9 + rank, 44 + tensor.name.size() + 2 * rank});
    std::uint64_t pieces = tensor.pieces.size();
    if (tensor.tiling && !is_indexed) pieces = cell_count(tilings[*tensor.tiling]);
    if (pieces <= 1) continue;
    about_tensor(tensor.name, [&] {
      check_limit("the number of pieces", pieces, limits::max_pieces_per_tensor);
    });
    const std::uint64_t empty = std::ranges::count_if(tensor.pieces, [&](const Piece& piece) {
      return byte_size(tensor.dtype, piece.box.value().shape) == 0;
    });
    add({pieces * (11 + 2 * rank) - 4 * empty, pieces * (30 + 4 * rank)});
  }
  if (!is_indexed) return;
  for (const Tiling& tiling : tilings) {
    for (const Grid& grid : tiling) {
      const std::uint64_t count = 4 + 2 * grid.first.shape.size() + 4 * grid.repeats.size();
      add({count, 2 * count});
    }
  }
  add({manifest.index.segments.size(), 3 * manifest.index.segments.size()});
}

void ManifestSize::check() const {
  check_limit("the shard count", shards, limits::max_shards);
  check_limit("the file count", files, limits::max_files);
  check_limit("the number of JSON values in the manifest", values, limits::max_json_values);
  check_limit("the manifest's size", bytes, limits::max_manifest_bytes);
}

} // namespace dscheckpoint::format
