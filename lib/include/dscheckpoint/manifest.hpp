// What a checkpoint holds and where: manifest.json as structs. docs/format.md defines each field.
#pragma once

#include "dscheckpoint/tensor.hpp"

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace dscheckpoint {

inline constexpr std::uint64_t format_version = 1;

using Metadata = std::map<std::string, std::string>;

// An XXH3-128 value. It detects accidents, not forgery.
struct Checksum {
  std::uint64_t high = 0;
  std::uint64_t low = 0;

  bool operator==(const Checksum&) const = default;
};

// The Reed-Solomon parity of one shard, which lies in a file beside it.
struct ParityInfo {
  std::uint64_t rows = 0;
  std::uint64_t row_bytes = 0;
  Checksum table_checksum;
};

// The range of a sealed file (see FileData::sealed) that holds one shard's blocks. The file with
// the shard's own name then holds only the shard's header and block table.
struct SealedPart {
  std::string path; // the sealed file's path in the checkpoint's folder
  std::string name; // the file's temporary name, used until its save has committed
  std::uint64_t file_bytes = 0;
  std::uint64_t offset = 0;
  std::uint64_t size_bytes = 0;
  bool in_place = false; // the checkpoint is a seal, and the file lies beside its folder
};

// Describes a shard whose stream is the XOR of earlier shards, and can rebuild one that is lost.
struct XorParity {
  std::string id;                    // the ID in the XOR shard's header
  std::vector<std::uint64_t> covers; // for each covered shard, this shard's index minus its index
};

struct ShardInfo {
  std::string name;
  std::uint64_t size_bytes = 0;
  std::uint64_t block_count = 0;
  Checksum table_checksum;
  std::optional<ParityInfo> parity = std::nullopt;
  bool tiered = false; // some blocks use the tiered codec
  std::optional<SealedPart> sealed = std::nullopt;
  std::optional<XorParity> xor_parity = std::nullopt;
};

// A range of a shard's stream, which is its decoded blocks in table order.
struct Extent {
  std::uint64_t shard = 0;
  std::uint64_t offset = 0;
  std::uint64_t size_bytes = 0;
};

struct Piece {
  std::optional<Box> box; // none: the whole tensor
  std::vector<Extent> data;
};

struct TensorInfo {
  std::string name;
  DType dtype = DType::u8;
  Shape shape;
  std::vector<Piece> pieces;           // they tile the tensor; none with either member below
  std::optional<std::size_t> alias_of; // index of the tensor that holds this one's bytes
  // Set if the pieces are in the checkpoint's PieceIndex: the position in its `tilings`.
  std::optional<std::size_t> tiling = std::nullopt;
};

// One level of a Grid. All that the earlier levels fill is laid `count` times in a row along
// `axis`. In each copy the ranks are `rank_step` higher than in the one before.
struct Repeat {
  std::uint64_t axis = 0;
  std::uint64_t count = 0;
  std::uint64_t rank_step = 0;

  auto operator<=>(const Repeat&) const = default;
};

// Equal pieces, called cells, that fill a box without gaps.
struct Grid {
  Box first;              // the cell with the lowest start
  std::uint64_t rank = 0; // which has written that cell
  std::vector<Repeat> repeats = {};
};

using Tiling = std::vector<Grid>; // grids that cover each element of a tensor exactly once

// Takes the place of the lists of pieces in a checkpoint of many ranks. The tilings say which rank
// has written each piece, and that rank's segment, which lies in one of its shards, says where.
struct PieceIndex {
  std::vector<Tiling> tilings;  // tensors that are divided alike share one
  std::vector<Extent> segments; // by rank; the size is 0 for a rank that has none
};

// A saved file: its own data, followed by the bytes of the tensors listed.
struct FileInfo {
  std::string path;
  std::uint64_t size_bytes = 0;
  std::vector<Extent> data;
  std::vector<std::size_t> tensors;
  Metadata metadata;   // a safetensors file's __metadata__
  bool sealed = false; // stored in the checkpoint's folder as an ordinary file
  // Set for a small file of a seal, which has no shard of its own and is checked as a whole. `data`
  // is then empty, or names a copy of the file that only a repair reads.
  std::optional<Checksum> checksum = std::nullopt;
};

// The saves of one launch whose sequence numbers lie from `first` to `last`.
struct LaunchSpan {
  std::string launch; // the launch's ID; empty means any launch
  std::uint64_t first = 0;
  std::uint64_t last = 0;
};

// A checkpoint's place in the training run that saved it.
struct RunRecord {
  std::string id;
  std::uint64_t step = 0;
  std::uint64_t sequence = 0; // the order of saving, which need not be that of the steps
  std::optional<double> metric;
  // The saves that this save descends from, oldest first. The last span belongs to this save's own
  // launch. An empty list means every save with a lower sequence number.
  std::vector<LaunchSpan> lineage;
  // Not stored. A save calls it just before its commit, and fails if it throws. That stops the save
  // of a launch whose run another launch has taken over meanwhile.
  std::function<void()> before_commit;
  std::optional<bool> higher_is_better; // of the metric; older checkpoints do not say
  std::vector<std::string> pruned;      // the patterns of the values that prune_run() has dropped
};

struct Manifest {
  std::string id;      // 32 hex digits, different for every save
  std::string created; // UTC, as 2026-01-31T12:00:00Z
  std::string writer;
  Metadata metadata;
  std::vector<ShardInfo> shards;
  std::vector<TensorInfo> tensors;
  std::vector<FileInfo> files;
  std::vector<std::string> directories; // only empty directories; file paths imply the others
  std::string state;                    // JSON text; empty if there is none
  std::optional<RunRecord> run;
  bool has_spare = false; // a spare copy of the manifest is stored beside it
  bool in_place = false;  // this is a seal's manifest: the files lie outside its folder
  PieceIndex index;       // empty, unless some tensor has a `tiling`
};

// The bytes of all tensors and files, with aliases and the tensors inside files counted once.
std::uint64_t content_bytes(const Manifest& manifest);

} // namespace dscheckpoint
