#include "checkpoint/repair/shard_rebuild.hpp"

#include "checkpoint/write/parity_writer.hpp"

#include <algorithm>
#include <map>

namespace dscheckpoint::checkpoint {
namespace {

using limits::page_bytes;

// By their offsets.
using SolvedPages = std::map<std::uint64_t, std::vector<std::byte>>;

void solve_column(DamageScan& scan, const format::ParityShape& shape, std::uint64_t column,
                  format::ParityCoder& coder, SolvedPages& pages) {
  const std::vector<std::uint64_t> lost = scan.lost_in(column);
  if (lost.empty()) return;
  const std::vector<std::uint64_t> sound = scan.parity_for(column);
  const aio::Buffer known(lost.size() * page_bytes);
  const aio::Buffer solved(known.size());
  std::vector<format::ParityCoder::SoundPage> parity;
  for (std::size_t i = 0; i < lost.size(); ++i) {
    const std::span page = known.bytes().subspan(i * page_bytes, page_bytes);
    scan.parity.read(sound.at(i), page);
    parity.push_back({sound[i] / shape.row_bytes, page});
  }
  coder.recover(lost, parity, solved.bytes());
  for (std::size_t i = 0; i < lost.size(); ++i) {
    const std::span page = solved.bytes().subspan(i * page_bytes, page_bytes);
    pages[lost[i]].assign(page.begin(), page.end());
  }
}

// A lost page depends only on its column, so only the strips of columns with a loss are read.
SolvedPages solve_lost_pages(aio::Context& context, DamageScan& scan, const ShardInfo& shard) {
  constexpr std::uint64_t strip_columns = 128;
  const format::ParityShape shape = format::ParityShape::of(shard);
  ParityWriter sums(shape);
  const aio::Buffer strip(strip_columns * page_bytes);
  SolvedPages pages;
  for (std::uint64_t first = 0; first < shape.columns(); first += strip_columns) {
    const std::uint64_t end = std::min(first + strip_columns, shape.columns());
    std::uint64_t column = first;
    while (column < end && scan.lost_in(column).empty()) ++column;
    if (column == end) continue;
    for (std::uint64_t at = column * page_bytes; at < shard.size_bytes; at += shape.row_bytes) {
      context.report({"repair", 0, shard.size_bytes});
      const std::span bytes =
          strip.bytes().first(std::min((end - column) * page_bytes, shard.size_bytes - at));
      scan.content.read(at, bytes);
      sums.coder.add(at, bytes);
    }
    for (; column < end; ++column) solve_column(scan, shape, column, sums.coder, pages);
  }
  return pages;
}

} // namespace

MendedShard::MendedShard(aio::Context& context, aio::Path path, const ShardInfo& shard,
                         std::unique_ptr<DamageScan> scan)
    : context_(context), path_(std::move(path)),
      shard_(shard), status_{.size_bytes = shard.size_bytes}, scan_(std::move(scan)) {
  scan_->close_files();
}

void MendedShard::read(std::uint64_t offset, std::span<std::byte> out) {
  if (!solved_ && !scan_->content.has(offset, out.size())) {
    solved_ = solve_lost_pages(context_, *scan_, shard_);
  }
  scan_->content.read(offset, out);
  scan_->close_files(); // Windows may not replace a file that is open, and there may be thousands
  if (!solved_) return;
  for (auto page = solved_->lower_bound(offset);
       page != solved_->end() && page->first < offset + out.size(); ++page) {
    std::ranges::copy(page->second, out.subspan(page->first - offset).begin());
  }
}

void MendedShard::write(store::ObjectWriter* content, store::ObjectWriter* parity) {
  std::optional<ParityWriter> sums;
  if (parity != nullptr) sums.emplace(format::ParityShape::of(shard_));
  const aio::Buffer chunk(std::min<std::uint64_t>(scan_chunk_bytes, shard_.size_bytes));
  for (std::uint64_t offset = 0; offset < shard_.size_bytes; offset += chunk.size()) {
    context_.report({"repair", offset, shard_.size_bytes});
    const std::span bytes =
        chunk.bytes().first(std::min<std::uint64_t>(chunk.size(), shard_.size_bytes - offset));
    read(offset, bytes);
    if (content != nullptr) content->append(bytes);
    if (sums) sums->coder.add(offset, bytes);
  }
  solved_.reset();
  if (content != nullptr) content->finish();
  ShardInfo described = shard_;
  if (sums) sums->write(*parity, described);
}

std::uint64_t MendedShard::bytes_from_parity() const {
  return scan_->content.lost_bytes() + scan_->content.worked_out_bytes();
}

} // namespace dscheckpoint::checkpoint
