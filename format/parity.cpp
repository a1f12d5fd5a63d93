#include "format/parity.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "format/checksum.hpp"
#include "format/endian.hpp"
#include "format/galois.hpp"
#include "format/sealed.hpp"

#include <algorithm>
#include <cmath>

namespace dscheckpoint::format {
namespace {

using limits::page_bytes;

constexpr std::uint64_t field_size = 256; // the rows of data and of parity, together
constexpr std::uint64_t usual_rows = 4;   // each costs another multiplication of every byte
constexpr std::uint64_t most_rows = 16;
constexpr std::uint64_t strip_bytes = std::uint64_t{64} << 10;

// A Cauchy matrix, any square part of which can be inverted.
unsigned char coefficient(std::uint64_t parity_row, std::uint64_t data_row) {
  return galois::inverse(static_cast<unsigned char>((field_size - 1 - parity_row) ^ data_row));
}

std::uint64_t page_sum(std::span<const std::byte> page) { return checksum(page).low; }

// The shard's own checksum keeps another shard's parity file from vouching for any page.
std::uint64_t table_entry(std::uint64_t sum, const ShardInfo& shard) {
  return sum ^ shard.table_checksum.low;
}

} // namespace

ParityShape ParityShape::plan(double share, std::uint64_t shard_bytes) {
  const auto affordable = static_cast<std::uint64_t>(share * (field_size - usual_rows));
  const std::uint64_t rows = std::clamp<std::uint64_t>(affordable, 1, usual_rows);
  const auto wanted =
      static_cast<std::uint64_t>(std::ceil(share * static_cast<double>(shard_bytes)));
  return {rows, round_up(divide_up(wanted, rows)), shard_bytes};
}

ParityShape ParityShape::of(const ShardInfo& shard) {
  return {shard.parity.value().rows, shard.parity->row_bytes, shard.size_bytes};
}

void ParityShape::check() const {
  if (rows == 0 || rows > most_rows || row_bytes == 0 || row_bytes % page_bytes != 0 ||
      row_bytes > max_parity_bytes / rows || row_bytes > shard_bytes ||
      divide_up(shard_bytes, row_bytes) > field_size - rows) {
    malformed("{} rows of {} bytes cannot be the parity of a shard of {}", rows, row_bytes,
              shard_bytes);
  }
}

std::uint64_t ParityShape::table_bytes() const {
  return round_up((shard_bytes + parity_bytes()) / page_bytes * sizeof(std::uint64_t));
}

std::uint64_t stored_bytes(const ShardInfo& shard) {
  return shard_file_bytes(shard) + (shard.sealed ? shard.sealed->size_bytes : 0) +
         (shard.parity ? ParityShape::of(shard).file_bytes() : 0);
}

bool page_matches(std::span<const std::byte> table, const ShardInfo& shard, std::uint64_t index,
                  std::span<const std::byte> page) {
  return load<std::uint64_t>(&table[index * sizeof(std::uint64_t)]) ==
         table_entry(page_sum(page), shard);
}

ParityCoder::ParityCoder(const ParityShape& shape, std::span<std::byte> rows)
    : shape_(shape), rows_(rows), page_sums_(shape.shard_bytes / page_bytes) {
  std::vector<unsigned char> factors(shape.rows);
  for (std::uint64_t data_row = 0; data_row * shape.row_bytes < shape.shard_bytes; ++data_row) {
    for (std::uint64_t i = 0; i < shape.rows; ++i) factors[i] = coefficient(i, data_row);
    multipliers_.push_back(galois::multipliers(factors));
  }
}

void ParityCoder::add(std::uint64_t offset, std::span<const std::byte> pages) {
  std::array<std::byte*, most_rows> sums{};
  while (!pages.empty()) {
    const std::uint64_t start = offset % shape_.row_bytes;
    const std::span part = pages.first(std::min<std::uint64_t>(
        {pages.size(), shape_.row_bytes - start, strip_bytes - start % strip_bytes}));
    for (std::size_t done = 0; done < part.size(); done += page_bytes) {
      page_sums_.at((offset + done) / page_bytes) = page_sum(part.subspan(done, page_bytes));
    }
    for (std::uint64_t i = 0; i < shape_.rows; ++i) sums.at(i) = &row(i)[start];
    const std::lock_guard lock(strip_mutexes_.at(start / strip_bytes % strip_mutexes_.size()));
    galois::add_multiples(multipliers_.at(offset / shape_.row_bytes), part,
                          std::span(sums).first(shape_.rows));
    offset += part.size();
    pages = pages.subspan(part.size());
  }
}

// What the original parity has over our sums is the lost pages' part in it: a system of equations.
void ParityCoder::recover(std::span<const std::uint64_t> lost, std::span<const SoundPage> parity,
                          std::span<std::byte> out) const {
  const std::size_t count = lost.size();
  std::vector<unsigned char> matrix;
  std::vector<std::byte*> pages;
  for (std::size_t i = 0; i < count; ++i) {
    for (const std::uint64_t offset : lost) {
      matrix.push_back(coefficient(parity[i].row, offset / shape_.row_bytes));
    }
    pages.push_back(&out[i * page_bytes]);
  }
  const std::vector<unsigned char> solution = galois::invert(std::move(matrix), count);
  std::ranges::fill(out, std::byte{0});
  std::vector<std::byte> missing(page_bytes);
  std::vector<unsigned char> factors(count);
  for (std::size_t i = 0; i < count; ++i) {
    const std::span ours = row(parity[i].row).subspan(lost.front() % shape_.row_bytes, page_bytes);
    std::ranges::transform(ours, parity[i].bytes, missing.begin(), std::bit_xor());
    for (std::size_t page = 0; page < count; ++page) factors[page] = solution[page * count + i];
    galois::add_multiples(galois::multipliers(factors), missing, pages);
  }
}

void ParityCoder::encode_table(const ShardInfo& shard, std::span<std::byte> out) const {
  std::ranges::fill(out, std::byte{0});
  std::byte* entry = out.data();
  const auto append = [&](std::uint64_t sum) {
    store(entry, table_entry(sum, shard));
    entry += sizeof sum;
  };
  std::ranges::for_each(std::span(page_sums_).first(shard.size_bytes / page_bytes), append);
  for (std::uint64_t i = 0; i < shape_.rows; ++i) {
    for (std::uint64_t at = 0; at < shard.parity.value().row_bytes; at += page_bytes) {
      append(page_sum(row(i).subspan(at, page_bytes)));
    }
  }
}

} // namespace dscheckpoint::format
