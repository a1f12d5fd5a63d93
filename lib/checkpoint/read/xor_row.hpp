// Working out a shard from the others that share an XOR parity with it.
#pragma once

#include "checkpoint/read/sealed_shard.hpp"
#include "format/shard.hpp"
#include "store/manifest.hpp"

namespace dscheckpoint::checkpoint {

// The shards that another is worked out from.
struct XorSource {
  const store::Stored* stored;
  // If set, it may give an object to read in the place of a damaged shard, or else null.
  std::function<std::shared_ptr<store::Object>(std::size_t shard)> substitute;
};

// Reads as the shard `wanted`, which is the XOR shard itself or one that it covers. Nothing is
// checked: where another of them is missing or damaged, the bytes are wrong. For one thread.
class WorkedOutShard final : public store::Object {
public:
  WorkedOutShard(aio::Context& context, const XorSource& others, std::size_t xor_shard,
                 std::size_t wanted);

  [[nodiscard]] const aio::Path& path() const override { return path_; }
  [[nodiscard]] const store::ObjectStatus& status() const override { return status_; }
  void read(std::uint64_t offset, std::span<std::byte> out) override; // whole pages

  // The bytes that the others have in storage.
  [[nodiscard]] std::uint64_t present_bytes() const;
  [[nodiscard]] bool has_met_a_gap() const { return has_met_a_gap_; }

private:
  struct Member {
    std::size_t shard;
    std::uint64_t start; // among all of them, end to end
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
  format::BlockTable table_; // with an entry for each block of the row that has been worked out
  bool has_met_a_gap_ = false;
};

} // namespace dscheckpoint::checkpoint
