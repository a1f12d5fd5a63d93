// From requests for tensors, slices and files to the blocks that hold them.
#pragma once

#include "checkpoint/read/shard_reader.hpp"
#include "dscheckpoint/reader.hpp"
#include "format/box.hpp"

#include <deque>

namespace dscheckpoint::checkpoint {

// Adding validates a request and touches nothing. Targets are borrowed until run() returns.
class Load {
public:
  explicit Load(const store::Stored& stored) : stored_(stored) {}

  // The bytes go to `target` from `offset` on; the caller has checked that they fit.
  void add_tensor(const TensorInfo& tensor, const std::optional<Box>& slice, const Target& target,
                  std::uint64_t offset);
  void add_file(const FileInfo& file, const Target& target);
  void run(aio::Context& context);

private:
  // An extent that some target needs, all of it or only what `overlap` picks out.
  struct Want {
    Extent extent;
    std::uint64_t piece_offset; // of the extent, within its piece
    const format::Overlap* overlap;
    const Target* target;
    std::uint64_t target_offset;
  };

  class Job final : public ShardJob {
  public:
    std::vector<std::size_t> choose(const format::BlockTable& table) override;
    std::uint64_t take(std::size_t position, const format::BlockEntry& block,
                       std::span<const std::byte> content) override;

    std::vector<Want> wants;

  private:
    std::vector<std::vector<const Want*>> served_; // by each chosen block
  };

  void add_extents(const std::vector<Extent>& extents, const format::Overlap* overlap,
                   const Target& target, std::uint64_t offset);

  const store::Stored& stored_;
  std::deque<format::Overlap> overlaps_;
  std::map<std::size_t, Job> jobs_;
  std::uint64_t total_bytes_ = 0;
};

} // namespace dscheckpoint::checkpoint
