// Reads plain pieces of other programs' files through the read pipeline. A piece in a file that has
// a cover is read through the cover's shards, and so is checked block by block.
#pragma once

#include "checkpoint/read/load.hpp"
#include "interop/import/source_file.hpp"

namespace dscheckpoint::interop {

// The add methods only record a request. Targets and pieces' files are borrowed until run()
// returns.
class PieceLoad {
public:
  PieceLoad(aio::Context& context, checkpoint::Targets targets)
      : context_(context), targets_(targets), plain_(files_, targets) {}

  // As checkpoint::Load's, for one piece of `tensor`.
  void add_piece(const TensorInfo& tensor, const PlainPiece& piece, const std::optional<Box>& slice,
                 const Target& target, std::uint64_t offset);
  void add_bytes(const PlainPiece& piece, Target target);
  // Limits later calls of add_piece(), as Load::clip() does.
  void clip(std::uint64_t begin, std::uint64_t end) { window_ = {begin, end}; }

  // A piece in a zip entry is checked in one of two ways. count() adds the piece's bytes to the
  // Archive's running CRC, which Archive::check_unchanged() completes and compares later.
  // check_entry() makes run() read the whole entry, in the same reads that fill the targets, and
  // throw if its CRC is wrong. Both ignore a piece without an archive.
  void count(const PlainPiece& piece);
  void check_entry(const PlainPiece& piece);

  void run();

private:
  struct Route {
    checkpoint::Load& load;
    std::vector<Extent> extents;
  };
  struct CoveredLoad {
    const Cover* cover;
    checkpoint::Load load;
  };
  struct NamedPiece {
    const std::string* tensor;
    PlainPiece piece;
  };
  using Watcher = std::function<void(std::uint64_t offset, std::span<const std::byte>)>;

  Route route(const PlainPiece& piece);
  void watch(const PlainPiece& piece, Watcher watcher);
  void name_tensors_hit(Fault& fault) const;

  aio::Context& context_;
  checkpoint::Targets targets_;
  std::pair<std::uint64_t, std::uint64_t> window_{0, UINT64_MAX};
  std::vector<const checkpoint::PlainFile*> files_;
  std::map<const SourceFile*, std::size_t> file_numbers_; // in `files_`
  checkpoint::Load plain_;
  std::map<const store::Stored*, CoveredLoad> covered_;
  std::vector<NamedPiece> covered_pieces_;
  std::deque<Target> own_targets_;
  std::map<std::pair<const Archive*, std::size_t>, std::atomic<std::uint32_t>> crcs_; // by entry
};

} // namespace dscheckpoint::interop
