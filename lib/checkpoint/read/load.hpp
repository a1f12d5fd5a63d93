// Loading: turns requests for tensors, slices and files into reads of the blocks that hold them.
#pragma once

#include "checkpoint/read/shard_reader.hpp"
#include "dscheckpoint/reader.hpp"
#include "format/box.hpp"

#include <deque>

namespace dscheckpoint::checkpoint {

// The add methods only validate and record a request. Targets are borrowed until run() returns.
class Load {
public:
  explicit Load(const store::Stored& stored) : stored_(stored) {}

  // The bytes go to `target` from `offset` on; the caller has checked that they fit.
  void add_tensor(const TensorInfo& tensor, const std::optional<Box>& slice, const Target& target,
                  std::uint64_t offset);
  // `file` must be an entry of the manifest, or otherwise stay valid until run() returns.
  void add_file(const FileInfo& file, const Target& target);
  // Limits the requests added after this call to the offsets [begin, end) of their targets.
  void clip(std::uint64_t begin, std::uint64_t end) { window_ = {begin, end}; }
  void run(aio::Context& context);

private:
  // An extent that a target needs: all of it if `overlap` is null, or else the selected bytes.
  struct Want {
    Extent extent;
    std::uint64_t piece_offset; // of the extent, within its piece
    const format::Overlap* overlap;
    const Target* target;
    std::uint64_t target_offset;
    bool of_slice;
    std::pair<std::uint64_t, std::uint64_t> window; // see clip()

    // Calls deliver(piece offset, target offset, size) for each needed range of piece bytes in the
    // interval [from, to).
    template <class Deliver>
    void for_each(std::uint64_t from, std::uint64_t to, Deliver deliver) const;
  };

  struct SmallFile {
    const FileInfo* file;
    const Target* target;
    std::pair<std::uint64_t, std::uint64_t> window;
  };

  class Job final : public ShardJob {
  public:
    [[nodiscard]] bool takes_much_of(const ShardInfo& shard) const override;
    std::vector<std::size_t> choose(const format::BlockTable& table) override;
    std::uint64_t take(std::size_t position, const format::BlockEntry& block,
                       std::span<const std::byte> content) override;

    std::vector<Want> wants;

  private:
    std::vector<std::vector<const Want*>> served_; // for each chosen block, the wants it serves
  };

  void add_extents(const std::vector<Extent>& extents, const format::Overlap* overlap,
                   const Target& target, std::uint64_t offset, bool of_slice = false);

  const store::Stored& stored_;
  std::deque<format::Overlap> overlaps_;
  std::map<std::size_t, Job> jobs_;
  std::vector<SmallFile> small_files_;
  std::uint64_t total_bytes_ = 0;
  std::pair<std::uint64_t, std::uint64_t> window_{0, UINT64_MAX};
};

} // namespace dscheckpoint::checkpoint
