// A shard's parity file: where things lie in it, and its Reed-Solomon code.
#pragma once

#include "dscheckpoint/limits.hpp"
#include "dscheckpoint/manifest.hpp"
#include "format/galois.hpp"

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
// The size of each shard, parity file and sealed file, by the name that it has before the commit.
std::map<std::string, std::uint64_t> object_sizes(const Manifest& manifest);

// Whether entry `index` of the parity table of `shard` is that of `page`.
bool page_matches(std::span<const std::byte> table, const ShardInfo& shard, std::uint64_t index,
                  std::span<const std::byte> page);

// Sums up a shard's pages, which may come in any order and from several threads. It needs ISA-L.
//
// Adding a page reads and writes a page of every parity row, and large rows do not fit the cache.
// So where it pays, the coder holds pages back until it has four of a column, and adds them in one
// pass. That takes less than half of the memory traffic.
class ParityCoder {
public:
  // `shape.shard_bytes` need only be an upper bound. `rows` are zeros, of shape.parity_bytes().
  // `held` is room for the pages that are held back: empty, or of held_bytes(shape).
  ParityCoder(const ParityShape& shape, std::span<std::byte> rows, std::span<std::byte> held = {});

  static std::uint64_t held_bytes(const ParityShape& shape); // 0 if holding back does not pay

  void add(std::uint64_t offset, std::span<const std::byte> pages); // each page once

  struct SoundPage {
    std::uint64_t row;
    std::span<const std::byte> bytes;
  };
  // With all other pages of their column added: works out the pages at the offsets `lost`, from as
  // many pages of the original parity.
  void recover(std::span<const std::uint64_t> lost, std::span<const SoundPage> parity,
               std::span<std::byte> out);

  // With every page added: the table for `shard`, whose parity rows have the size of `shape`'s or,
  // if the shard is shorter than a row, that of the shard.
  void encode_table(const ShardInfo& shard, std::span<std::byte> out);

  // A row is complete only after encode_table().
  [[nodiscard]] std::span<std::byte> row(std::uint64_t index) const {
    return rows_.subspan(index * shape_.row_bytes, shape_.row_bytes);
  }

private:
  static constexpr std::size_t most_held_pages = galois::batch_sources - 1; // of one column

  struct Column {
    std::uint8_t held_count = 0;
    std::array<std::uint8_t, most_held_pages> data_rows{}; // of the held pages
  };

  void add_now(std::uint64_t data_row, std::uint64_t start, std::span<const std::byte> pages);
  void add_or_hold(std::uint64_t data_row, std::uint64_t column, std::span<const std::byte> page);
  void add_held(std::uint64_t column);
  [[nodiscard]] std::span<std::byte> held_page(std::uint64_t column, std::size_t index) const;

  ParityShape shape_;
  std::span<std::byte> rows_;
  std::vector<std::vector<unsigned char>> multipliers_; // ISA-L's tables, for each row of data
  std::vector<std::uint64_t> page_sums_;
  std::span<std::byte> held_;
  std::vector<Column> columns_; // empty unless pages are held back
  std::vector<std::array<std::uint64_t, galois::batch_sums>> matrices_; // for each row of data
  std::array<std::mutex, 61> strip_mutexes_;
};

} // namespace dscheckpoint::format
