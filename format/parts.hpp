// What the ranks of a group tell each other about a save: a PlanPart before any of them writes, and
// a Part afterwards. Either may stand for one rank, or for several that follow each other.
#pragma once

#include "format/manifest_size.hpp"

#include <string_view>

namespace dscheckpoint::format {

// A statement that some ranks hold a replica of a piece.
struct Claim {
  std::size_t tensor = 0; // an index into the part's tensors
  Box box;
  std::uint32_t holders = 1; // how many ranks should
  Checksum digest;
  std::uint32_t first_rank = 0;
  std::uint32_t seen = 1; // how many do
  Tiling written = {};    // the parts of the piece that they will write, as grids of one cell
};

// Sums over all the ranks of a part. Checksums are added as two 64-bit numbers that wrap around.
struct PlanTotals {
  Checksum layouts;  // of a checksum of each rank's tensors and pieces
  Checksum replicas; // of terms that cancel if all holders of each replica have the same bytes
  std::uint64_t claim_count = 0;
  ManifestSize size; // of the entries of files and shards

  void add(const PlanTotals& other);
};

struct PlanPart {
  PlanTotals totals;
  // Only as much as rank 0 has asked for: the metadata, the folders and the state; or tensors, each
  // of which is an alias or has a tiling.
  Manifest manifest;
  std::uint32_t state_rank = 0;           // the first rank that has given a state
  std::vector<std::uint64_t> first_ranks; // for each tensor, the first that has named it
  std::vector<Claim> claims;              // their pieces are not in the tensors' tilings
};

struct Part {
  // The shards, files and segments, and the pieces that the checkpoint's manifest will list.
  Manifest manifest;
  std::uint64_t reused_bytes = 0;
};

// Each is a line of JSON and a manifest. Decoding throws ErrorKind::damaged.
std::string encode_plan_part(PlanPart part);
PlanPart decode_plan_part(std::string_view source);
std::string encode_part(const Part& part);
Part decode_part(std::string_view source);

} // namespace dscheckpoint::format
