// Counting the NaNs and infinities of each tensor.
#pragma once

#include "audit/session.hpp"
#include "audit/values.hpp"
#include "checkpoint/read/piece_index.hpp"
#include "dscheckpoint/audit.hpp"

#include <array>

namespace dscheckpoint::auditing {

// Counts in the blocks of one of our checkpoints as an audit reads them, so it reads nothing.
class BlockScan {
public:
  // `add_indexed` is given a function, to which it passes the pieces that `manifest` does not list.
  using AddIndexed = std::function<void(const checkpoint::PieceVisitor&)>;
  explicit BlockScan(const Manifest& manifest, const AddIndexed& add_indexed = {});

  // A checkpoint::BlockWatch.
  void see(std::size_t shard, std::uint64_t offset, std::span<const std::byte> content);
  [[nodiscard]] std::vector<NonfiniteTensor> result() const;

private:
  // An extent of a tensor that can hold such values.
  struct Stretch {
    std::uint64_t begin;
    std::uint64_t end;
    std::uint64_t furthest_end; // of this one and those before it
    std::size_t tensor;
    std::uint64_t position; // of `begin`, in the tensor's pieces laid end to end
  };
  // An element that the end of a block or an extent has cut.
  struct Fragment {
    std::array<std::byte, 16> bytes;
    std::size_t size_bytes;
  };

  void scan(std::size_t tensor, std::uint64_t position, std::span<const std::byte> bytes);
  void gather(std::size_t tensor, std::uint64_t position, std::span<const std::byte> part);

  std::vector<TensorInfo> tensors_;             // without their pieces
  std::vector<std::vector<Stretch>> stretches_; // for each shard, ordered by their beginning
  std::mutex mutex_;
  std::vector<NonfiniteCount> counts_;
  std::map<std::pair<std::size_t, std::uint64_t>, Fragment> fragments_; // by tensor and element
};

// Reads the tensors of any set to count in them.
std::vector<NonfiniteTensor> scan_tensors(Session& session, TensorSet& set);

} // namespace dscheckpoint::auditing
