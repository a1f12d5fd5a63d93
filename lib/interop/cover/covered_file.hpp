// Reading any range of a file that has a cover, checking each block before a byte of it is used.
#pragma once

#include "format/shard.hpp"
#include "interop/cover/cover.hpp"
#include "interop/import/slab_cache.hpp"

namespace dscheckpoint::interop {

// Threads may share it. It keeps no file open.
class CoveredFile {
public:
  using RawRead = std::function<void(std::uint64_t offset, std::span<std::byte> out)>;

  // `read_raw` reads the file at `path` unchecked. `blocks` keeps the checked blocks of which only
  // a part has been asked for. Throws ErrorKind::damaged unless `size_bytes` is the recorded size.
  CoveredFile(aio::Context& context, Cover cover, aio::Path path, std::uint64_t size_bytes,
              RawRead read_raw, SlabCache& blocks);

  [[nodiscard]] const Cover& cover() const { return cover_; }
  void read(std::uint64_t offset, std::span<std::byte> out) const;

private:
  [[nodiscard]] const format::BlockTable& table_of(std::size_t shard) const;
  void read_block(std::size_t shard, const format::BlockEntry& block, std::byte* padded) const;

  aio::Context& context_;
  Cover cover_;
  aio::Path path_;
  RawRead read_raw_;
  SlabCache& blocks_;
  std::shared_ptr<const void> cache_key_ = std::make_shared<char>();
  mutable std::mutex mutex_; // for the tables
  mutable std::map<std::size_t, format::BlockTable> tables_;
};

} // namespace dscheckpoint::interop
