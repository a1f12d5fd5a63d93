// Getting the original bytes of a damaged shard from the pages that are sound.
#pragma once

#include "checkpoint/repair/damage_scan.hpp"

#include <map>

namespace dscheckpoint::checkpoint {

// Reads as the undamaged shard would, without changing anything in storage. Lost pages are solved
// from the parity at the first read, and take no more memory than the parity does. No file stays
// open between calls. For one thread.
class MendedShard final : public store::Object {
public:
  // `scan` has found enough. `shard` outlives this object.
  MendedShard(aio::Context& context, aio::Path path, const ShardInfo& shard,
              std::unique_ptr<DamageScan> scan);

  [[nodiscard]] const aio::Path& path() const override { return path_; }
  [[nodiscard]] const store::ObjectStatus& status() const override { return status_; }
  void read(std::uint64_t offset, std::span<std::byte> out) override; // whole, aligned pages

  // Writes the shard, its parity or both, and finishes each writer that is not null.
  void write(store::ObjectWriter* content, store::ObjectWriter* parity);

  [[nodiscard]] std::uint64_t bytes_from_parity() const;
  [[nodiscard]] std::uint64_t bytes_from_copies() const { return scan_->content.borrowed_bytes(); }

private:
  aio::Context& context_;
  aio::Path path_;
  const ShardInfo& shard_;
  store::ObjectStatus status_;
  std::unique_ptr<DamageScan> scan_;
  std::optional<std::map<std::uint64_t, std::vector<std::byte>>> solved_; // pages, by offset
};

} // namespace dscheckpoint::checkpoint
