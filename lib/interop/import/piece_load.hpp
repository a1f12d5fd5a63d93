// One pass of the read pipeline over plain pieces of other programs' files. A piece in a file that
// has a cover is read through the cover's shards, and so is checked block by block.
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
  void clip(std::uint64_t begin, std::uint64_t end) { window_ = {begin, end}; }

  // The two ways to check a piece that lies in a zip entry. count() gives the piece's bytes to its
  // Archive, which judges the entry later. With check_entry(), run() reads the whole entry, and
  // throws if the bytes that it has delivered from there do not have the entry's CRC.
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
