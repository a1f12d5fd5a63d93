#include "format/parity.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "base/stream_copy.hpp"
#include "format/checksum.hpp"
#include "format/endian.hpp"
#include "format/names.hpp"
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

std::map<std::string, std::uint64_t> object_sizes(const Manifest& manifest) {
  std::map<std::string, std::uint64_t> sizes;
  for (const ShardInfo& shard : manifest.shards) {
    sizes[shard.name] = shard_file_bytes(shard);
    if (shard.sealed) sizes[shard.sealed->name] = shard.sealed->file_bytes;
    if (!shard.parity) continue;
    sizes[parity_name(shard.name)] = ParityShape::of(shard).file_bytes();
  }
  return sizes;
}

bool page_matches(std::span<const std::byte> table, const ShardInfo& shard, std::uint64_t index,
                  std::span<const std::byte> page) {
  return load<std::uint64_t>(&table[index * sizeof(std::uint64_t)]) ==
         table_entry(page_sum(page), shard);
}

std::uint64_t ParityCoder::held_bytes(const ParityShape& shape) {
  constexpr std::uint64_t most_cached_bytes = std::uint64_t{12} << 20;
  const bool pays = fastest_instruction_set() == InstructionSet::avx512 &&
                    shape.rows == galois::batch_sums && shape.parity_bytes() > most_cached_bytes &&
                    shape.shard_bytes >= 4 * galois::batch_sources * shape.row_bytes;
  return pays ? most_held_pages * shape.row_bytes : 0;
}

ParityCoder::ParityCoder(const ParityShape& shape, std::span<std::byte> rows,
                         std::span<std::byte> held)
    : shape_(shape), rows_(rows), page_sums_(shape.shard_bytes / page_bytes), held_(held),
      columns_(held.empty() ? 0 : shape.columns()) {
  std::vector<unsigned char> factors(shape.rows);
  for (std::uint64_t data_row = 0; data_row * shape.row_bytes < shape.shard_bytes; ++data_row) {
    for (std::uint64_t i = 0; i < shape.rows; ++i) factors[i] = coefficient(i, data_row);
    multipliers_.push_back(galois::multipliers(factors));
    if (!held.empty()) {
      std::ranges::transform(factors, matrices_.emplace_back().begin(), galois::bit_matrix);
    }
  }
}

void ParityCoder::add(std::uint64_t offset, std::span<const std::byte> pages) {
  while (!pages.empty()) {
    const std::uint64_t data_row = offset / shape_.row_bytes;
    const std::uint64_t start = offset % shape_.row_bytes;
    const std::span part = pages.first(std::min<std::uint64_t>(
        {pages.size(), shape_.row_bytes - start, strip_bytes - start % strip_bytes}));
    for (std::size_t done = 0; done < part.size(); done += page_bytes) {
      page_sums_.at((offset + done) / page_bytes) = page_sum(part.subspan(done, page_bytes));
    }
    const std::lock_guard lock(strip_mutexes_.at(start / strip_bytes % strip_mutexes_.size()));
    if (held_.empty()) {
      add_now(data_row, start, part);
    } else {
      for (std::size_t done = 0; done < part.size(); done += page_bytes) {
        add_or_hold(data_row, (start + done) / page_bytes, part.subspan(done, page_bytes));
      }
      finish_streaming();
    }
    offset += part.size();
    pages = pages.subspan(part.size());
  }
}

void ParityCoder::add_now(std::uint64_t data_row, std::uint64_t start,
                          std::span<const std::byte> pages) {
  std::array<std::byte*, most_rows> sums{};
  for (std::uint64_t i = 0; i < shape_.rows; ++i) sums.at(i) = &row(i)[start];
  galois::add_multiples(multipliers_.at(data_row), pages, std::span(sums).first(shape_.rows));
}

std::span<std::byte> ParityCoder::held_page(std::uint64_t column, std::size_t index) const {
  return held_.subspan((column * most_held_pages + index) * page_bytes, page_bytes);
}

void ParityCoder::add_or_hold(std::uint64_t data_row, std::uint64_t column,
                              std::span<const std::byte> page) {
  auto& [held_count, data_rows] = columns_.at(column);
  if (held_count < most_held_pages) {
    stream_lines(page, held_page(column, held_count).data());
    data_rows.at(held_count++) = static_cast<std::uint8_t>(data_row);
    return;
  }
  galois::Batch batch{};
  for (std::size_t i = 0; i < galois::batch_sources; ++i) {
    const bool is_held = i < most_held_pages;
    batch.sources[i] = is_held ? held_page(column, i).data() : page.data();
    batch.matrices[i] = matrices_.at(is_held ? data_rows.at(i) : data_row).data();
  }
  for (std::size_t i = 0; i < galois::batch_sums; ++i) batch.sums[i] = &row(i)[column * page_bytes];
  galois::add_batch_avx512(batch, page_bytes);
  held_count = 0;
}

void ParityCoder::add_held(std::uint64_t column) {
  if (held_.empty()) return;
  auto& [held_count, data_rows] = columns_.at(column);
  for (std::size_t i = 0; i < held_count; ++i) {
    add_now(data_rows.at(i), column * page_bytes, held_page(column, i));
  }
  held_count = 0;
}

// What the original parity has over our sums is the lost pages' part in it: a system of equations.
void ParityCoder::recover(std::span<const std::uint64_t> lost, std::span<const SoundPage> parity,
                          std::span<std::byte> out) {
  add_held(lost.front() % shape_.row_bytes / page_bytes);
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

void ParityCoder::encode_table(const ShardInfo& shard, std::span<std::byte> out) {
  for (std::uint64_t column = 0; column < shape_.columns(); ++column) add_held(column);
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
