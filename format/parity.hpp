// A shard's parity file: where things lie in it, and its Reed-Solomon code.
#pragma once

#include "dscheckpoint/limits.hpp"
#include "dscheckpoint/manifest.hpp"

#include <array>
#include <mutex>
#include <span>

namespace dscheckpoint::format {

inline constexpr double least_parity_share = 0.005;
inline constexpr double most_parity_share = 0.5;
inline constexpr std::uint64_t max_parity_bytes = std::uint64_t{64} << 20; // of one shard

// The shard's file is cut into rows, and the parity is a few more. Each column of pages is coded
// by itself, so a run of damage is spread over many columns.
struct ParityShape {
  std::uint64_t rows = 0; // of parity
  std::uint64_t row_bytes = 0;
  std::uint64_t shard_bytes = 0;

  static ParityShape plan(double share, std::uint64_t shard_bytes);
  static ParityShape of(const ShardInfo& shard); // which has parity
  void check() const;                            // throws ErrorKind::damaged

  [[nodiscard]] std::uint64_t columns() const { return row_bytes / limits::page_bytes; }
  [[nodiscard]] std::uint64_t parity_bytes() const { return rows * row_bytes; }
  // The table follows the rows. It has an entry for each page of the shard, then of the rows.
  [[nodiscard]] std::uint64_t table_bytes() const;
  [[nodiscard]] std::uint64_t file_bytes() const { return parity_bytes() + table_bytes(); }
};

// The bytes of a shard and of its parity file.
std::uint64_t stored_bytes(const ShardInfo& shard);

// Whether entry `index` of the parity table of `shard` is that of `page`.
bool page_matches(std::span<const std::byte> table, const ShardInfo& shard, std::uint64_t index,
                  std::span<const std::byte> page);

// Sums up a shard's pages, which may come in any order and from several threads. It needs ISA-L.
class ParityCoder {
public:
  // `shape.shard_bytes` need only be an upper bound. `rows` are zeros, of shape.parity_bytes().
  ParityCoder(const ParityShape& shape, std::span<std::byte> rows);

  void add(std::uint64_t offset, std::span<const std::byte> pages); // each page once

  struct SoundPage {
    std::uint64_t row;
    std::span<const std::byte> bytes;
  };
  // With all other pages of their column added: works out the pages at the offsets `lost`, from as
  // many pages of the original parity.
  void recover(std::span<const std::uint64_t> lost, std::span<const SoundPage> parity,
               std::span<std::byte> out) const;

  // With every page added: the table for `shard`, whose parity rows have the size of `shape`'s or,
  // if the shard is shorter than a row, that of the shard.
  void encode_table(const ShardInfo& shard, std::span<std::byte> out) const;

  [[nodiscard]] std::span<std::byte> row(std::uint64_t index) const {
    return rows_.subspan(index * shape_.row_bytes, shape_.row_bytes);
  }

private:
  ParityShape shape_;
  std::span<std::byte> rows_;
  std::vector<std::vector<unsigned char>> multipliers_; // ISA-L's tables, for each row of data
  std::vector<std::uint64_t> page_sums_;
  std::array<std::mutex, 61> strip_mutexes_;
};

} // namespace dscheckpoint::format
