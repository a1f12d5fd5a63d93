// Loading: turns requests for tensors, slices and files into reads of the blocks that hold them.
#pragma once

#include "checkpoint/read/piece_index.hpp"
#include "checkpoint/read/plain_reader.hpp"
#include "dscheckpoint/reader.hpp"
#include "format/box.hpp"

#include <deque>

namespace dscheckpoint::checkpoint {

// Whether the caller will keep using the targets after a failed read (`in_use`) or discard them.
// Bytes are read and decoded straight into fresh targets, before they have been checked.
enum class Targets { in_use, fresh };

// The add methods only validate and record a request. Targets are borrowed until run() returns.
class Load {
public:
  // The `shard` of each extent is an index into the checkpoint's shards.
  Load(const store::Stored& stored, Targets targets) : stored_(&stored), targets_(targets) {}
  // Loads from plain files. An extent's `shard` is then an index into `files`, and its `offset` is
  // a position in that file.
  Load(const std::vector<const PlainFile*>& files, Targets targets)
      : files_(&files), targets_(targets) {}

  // The bytes go to `target` from `offset` on; the caller has checked that they fit. `tensor` must
  // not be an alias. If its pieces do not cover it, the rest of the target stays untouched. One
  // with a tiling must be an entry of the checkpoint's manifest.
  void add_tensor(const TensorInfo& tensor, const std::optional<Box>& slice, const Target& target,
                  std::uint64_t offset);
  // The same for extents that hold the bytes one after another.
  void add_bytes(const std::vector<Extent>& extents, const Target& target, std::uint64_t offset);
  // Like add_bytes(), for a target that only computes something from the bytes, such as a CRC.
  // These bytes do not count as progress.
  void watch(const std::vector<Extent>& extents, const Target& target);
  // `file` must be an entry of the checkpoint's manifest.
  void add_file(const FileInfo& file, const Target& target);
  // Limits the requests added after this call to the offsets [begin, end) of their targets.
  void clip(std::uint64_t begin, std::uint64_t end) { window_ = {begin, end}; }
  void run(aio::Context& context);

private:
  enum class Kind { whole, slice, watched };

  // An extent that a target needs: all of it if `overlap` is null, or else the selected bytes.
  struct Want {
    Extent extent;
    std::uint64_t piece_offset; // of the extent, within its piece
    const format::Overlap* overlap;
    const Target* target;
    std::uint64_t target_offset;
    Kind kind;
    std::pair<std::uint64_t, std::uint64_t> window; // see clip()

    // Calls deliver(piece offset, target offset, size) for each needed range of piece bytes in the
    // interval [from, to).
    template <class Deliver>
    void for_each(std::uint64_t from, std::uint64_t to, Deliver deliver) const;
  };

  // A request for a tensor whose pieces are still to be found in the index.
  struct Indexed {
    std::optional<Box> slice;
    const Target* target;
    std::uint64_t offset;
    std::pair<std::uint64_t, std::uint64_t> window;
  };

  struct SmallFile {
    const FileInfo* file;
    const Target* target;
    std::pair<std::uint64_t, std::uint64_t> window;
  };

  class Job final : public ShardJob {
  public:
    [[nodiscard]] bool takes_much_of(std::uint64_t size_bytes) const override;
    std::vector<std::size_t> choose(const format::BlockTable& table) override;
    std::span<std::byte> lend(std::size_t position, const format::BlockEntry& block) override;
    std::uint64_t take(std::size_t position, const format::BlockEntry& block,
                       std::span<const std::byte> content) override;

    std::vector<Want> wants;
    bool may_lend = false;

  private:
    struct Chosen {
      std::vector<const Want*> wants; // those that the block serves
      const Want* lender = nullptr;   // the want whose target the block is read or decoded into
    };
    std::vector<Chosen> chosen_;
  };

  void add_extents(const std::vector<Extent>& extents, const format::Overlap* overlap,
                   const Target& target, std::uint64_t offset, Kind kind);

  void add_indexed(aio::Context& context);
  void run_on_shards(aio::Context& context);

  const store::Stored* stored_ = nullptr;
  const std::vector<const PlainFile*>* files_ = nullptr;
  Targets targets_;
  std::deque<format::Overlap> overlaps_;
  std::map<std::size_t, Job> jobs_;
  std::vector<SmallFile> small_files_;
  std::vector<Indexed> indexed_;
  std::vector<PieceQuery> queries_; // one for each of those
  std::uint64_t total_bytes_ = 0;
  std::pair<std::uint64_t, std::uint64_t> window_{0, UINT64_MAX};
};

} // namespace dscheckpoint::checkpoint
