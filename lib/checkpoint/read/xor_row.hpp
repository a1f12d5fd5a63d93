// Reconstructing a shard from the other shards that share an XOR parity with it.
#pragma once

#include "checkpoint/read/sealed_shard.hpp"
#include "format/shard.hpp"
#include "store/manifest.hpp"

namespace dscheckpoint::checkpoint {

// The shards from which another shard is reconstructed.
struct XorSource {
  const store::Stored* stored;
  // Optional. Returns an object to read in place of a damaged shard, or null to read the stored
  // one.
  std::function<std::shared_ptr<store::Object>(std::size_t shard)> substitute;
};

// An object whose reads compute the shard `wanted`, which is the XOR shard itself or a shard that
// it covers. Nothing is checked, so the bytes are wrong wherever one of the other shards is missing
// or damaged. Not thread-safe.
class WorkedOutShard final : public store::Object {
public:
  WorkedOutShard(aio::Context& context, const XorSource& others, std::size_t xor_shard,
                 std::size_t wanted);

  [[nodiscard]] const aio::Path& path() const override { return path_; }
  [[nodiscard]] const store::ObjectStatus& status() const override { return status_; }
  void read(std::uint64_t offset, std::span<std::byte> out) override; // in whole pages only

  // How many bytes of the shards needed for the reconstruction are present in storage.
  [[nodiscard]] std::uint64_t present_bytes() const;
  [[nodiscard]] bool has_met_a_gap() const { return has_met_a_gap_; }

private:
  struct Member {
    std::size_t shard;
    std::uint64_t start; // the shard's offset when all covered shards are laid end to end
  };

  [[nodiscard]] JoinedShard open_shard(std::size_t shard) const;
  void add_shard(std::size_t shard, std::uint64_t offset, std::span<std::byte> sum);
  void add_columns(std::uint64_t column, std::span<std::byte> sum);
  void read_row(std::uint64_t column, std::span<std::byte> out);
  void read_table(std::uint64_t offset, std::span<std::byte> out);

  aio::Context& context_;
  const store::Stored& stored_;
  decltype(XorSource::substitute) substitute_;
  std::size_t xor_shard_;
  std::size_t wanted_;
  aio::Path path_;
  store::ObjectStatus status_;
  std::uint64_t row_bytes_;
  std::vector<Member> members_;
  std::uint64_t total_bytes_ = 0;
  std::uint64_t own_start_ = 0;
  aio::Buffer scratch_;
  std::vector<std::byte> header_;
  format::BlockTable table_; // gains an entry as each block of the XOR row is computed
  bool has_met_a_gap_ = false;
};

} // namespace dscheckpoint::checkpoint
