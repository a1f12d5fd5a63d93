// Reading a checkpoint's PieceIndex: finding where the pieces of tensors with a tiling lie. The
// segments are read through the pipeline and checked as any data is. The context keeps up to 64 MiB
// of them for later calls.
#pragma once

#include "checkpoint/read/shard_reader.hpp"
#include "format/tiling.hpp"

namespace dscheckpoint::checkpoint {

struct PieceQuery {
  const TensorInfo* tensor; // of the checkpoint's manifest, with a tiling
  Box box;
};

// Returns each query's tensor without its tiling, and with the pieces that meet the box. It reads
// only the segments of the ranks that have written those.
std::vector<TensorInfo> find_pieces(aio::Context& context, const store::Stored& stored,
                                    std::span<const PieceQuery> queries);

// Passes every piece in the index to `visit`, from several threads, one call at a time. A segment
// may be unreadable, or fail to describe its rank's pieces. That is an error, or with `faults` it
// is added there, and the visit goes on.
using PieceVisitor = std::function<void(std::size_t tensor, Piece piece)>;
void visit_indexed_pieces(aio::Context& context, const store::Stored& stored,
                          const PieceVisitor& visit, std::vector<ShardFault>* faults = nullptr);

// Returns the manifest with all pieces listed, and without an index.
Manifest with_all_pieces(aio::Context& context, const store::Stored& stored);

// Returns the indexes of the tensors with a tiling that have bytes in `lost`. If the segment that
// would tell is lost too, returns all that its rank has a piece of.
std::vector<std::size_t> indexed_tensors_in(aio::Context& context, const store::Stored& stored,
                                            const format::PiecesByRank& pieces, const Extent& lost);

} // namespace dscheckpoint::checkpoint
