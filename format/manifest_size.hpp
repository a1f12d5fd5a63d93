// How large a manifest will be, so that a save over a limit is refused before it writes its data.
#pragma once

#include "dscheckpoint/manifest.hpp"

namespace dscheckpoint::format {

// A close lower bound, so no manifest that would fit is refused. It takes each piece for one
// extent, and each number for one digit.
struct ManifestSize {
  std::uint64_t values = 0; // of JSON
  std::uint64_t bytes = 0;
  std::uint64_t shards = 0;
  std::uint64_t files = 0;

  void add(const ManifestSize& other);
  void add_shards(std::uint64_t count, bool with_parity);
  void add_files(const std::vector<FileInfo>& entries);
  // Adds the metadata, the folders and the state.
  void add_notes(const Manifest& manifest);
  // Adds the tensors, and with `is_indexed` their index. Without it, each cell of a tiling counts
  // as a piece that the manifest will list.
  void add_tensors(const Manifest& manifest, bool is_indexed = false);

  void check() const; // throws ErrorKind::usage
};

} // namespace dscheckpoint::format
