#include "checkpoint/read/piece_index.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "format/checksum.hpp"
#include "format/segment.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <numeric>

namespace dscheckpoint::checkpoint {
namespace {

using SegmentBytes = std::shared_ptr<const std::string>;
using TakeSegment = std::function<void(std::size_t rank, std::string_view segment)>;

// The checksum of a shard's table covers all its blocks, so it identifies a segment's bytes.
class KnownSegments {
public:
  static std::string key_of(const Manifest& manifest, std::size_t rank) {
    const Extent& segment = manifest.index.segments[rank];
    return text("{} {} {}", format::to_hex(manifest.shards[segment.shard].table_checksum),
                segment.offset, segment.size_bytes);
  }

  SegmentBytes find(const std::string& key) {
    const std::lock_guard lock(mutex_);
    const auto found = segments_.find(key);
    return found == segments_.end() ? nullptr : found->second;
  }

  void add(const std::string& key, const SegmentBytes& segment) {
    constexpr std::size_t most_bytes = std::size_t{64} << 20;
    const std::lock_guard lock(mutex_);
    if ((size_bytes_ += segment->size()) > most_bytes) {
      segments_.clear();
      size_bytes_ = segment->size();
    }
    segments_[key] = segment;
  }

private:
  std::mutex mutex_;
  std::map<std::string, SegmentBytes> segments_;
  std::size_t size_bytes_ = 0;
};

// Puts one segment together from its blocks, and passes it on as soon as it is whole.
class SegmentJob final : public ShardJob {
public:
  SegmentJob(const Extent& segment, std::function<void(const SegmentBytes&)> on_whole)
      : segment_(segment), on_whole_(std::move(on_whole)), missing_bytes_(segment.size_bytes) {}

  std::vector<std::size_t> choose(const format::BlockTable& table) override {
    const auto [first, end] = table.blocks_of(segment_);
    std::vector<std::size_t> chosen(end - first);
    std::iota(chosen.begin(), chosen.end(), first);
    bytes_ = std::make_shared<std::string>(segment_.size_bytes, '\0');
    return chosen;
  }

  std::uint64_t take(std::size_t /*position*/, const format::BlockEntry& block,
                     std::span<const std::byte> content) override {
    const auto [begin, end] = format::shared_range(segment_, block);
    std::memcpy(&(*bytes_)[begin - segment_.offset], &content[begin - block.stream_offset],
                end - begin);
    if ((missing_bytes_ -= end - begin) == 0) on_whole_(std::exchange(bytes_, nullptr));
    return end - begin;
  }

private:
  Extent segment_;
  std::function<void(const SegmentBytes&)> on_whole_;
  std::shared_ptr<std::string> bytes_;
  std::atomic<std::uint64_t> missing_bytes_;
};

// Calls `take` on any thread. With `is_lenient` it leaves out the segments that cannot be read, and
// returns their faults.
std::vector<ShardFault> read_segments(aio::Context& context, const store::Stored& stored,
                                      const std::vector<std::size_t>& ranks, bool is_lenient,
                                      const TakeSegment& take) {
  auto& known = context.kept<KnownSegments>("segments");
  std::deque<SegmentJob> jobs;
  ReadPlan plan{.phase = "index", .verifying = is_lenient, .names_indexed = !is_lenient};
  for (const std::size_t rank : ranks) {
    const Extent& segment = stored.manifest.index.segments[rank];
    if (segment.size_bytes == 0) {
      take(rank, {});
      continue;
    }
    const std::string key = KnownSegments::key_of(stored.manifest, rank);
    if (const SegmentBytes bytes = known.find(key)) {
      take(rank, *bytes);
      context.poll();
      continue;
    }
    jobs.emplace_back(segment, [&known, &take, key, rank](const SegmentBytes& bytes) {
      known.add(key, bytes);
      take(rank, *bytes);
    });
    plan.jobs.emplace_back(segment.shard, &jobs.back());
    plan.total_bytes += segment.size_bytes;
  }
  return jobs.empty() ? std::vector<ShardFault>() : read_shards(context, stored, plan);
}

// format::find_in_segment(), with the segment's file in its errors.
std::vector<Extent> extents_of(const store::Stored& stored, std::string_view segment,
                               std::size_t rank, const TensorInfo& tensor, const Box& cell) {
  const Manifest& manifest = stored.manifest;
  return amending([&] { return format::find_in_segment(segment, manifest, rank, tensor, cell); },
                  [&](Fault& fault) {
                    const store::Place path =
                        segment.empty()
                            ? store::manifest_path(stored.directory)
                            : stored.directory /
                                  manifest.shards[manifest.index.segments[rank].shard].name;
                    fault = damage_in(path, fault.cause);
                    fault.tensors = {tensor.name};
                  });
}

} // namespace

std::vector<TensorInfo> find_pieces(aio::Context& context, const store::Stored& stored,
                                    std::span<const PieceQuery> queries) {
  struct Wanted {
    std::size_t query;
    std::size_t piece;
  };
  std::vector<TensorInfo> found;
  found.reserve(queries.size());
  std::map<std::size_t, std::vector<Wanted>> by_rank;
  for (const auto& [tensor, box] : queries) {
    found.push_back({tensor->name, tensor->dtype, tensor->shape});
    std::vector<Piece>& pieces = found.back().pieces;
    format::for_each_cell(stored.manifest.index.tilings[tensor->tiling.value()], box,
                          [&](std::uint64_t rank, const Box& cell) {
                            by_rank[rank].push_back({found.size() - 1, pieces.size()});
                            pieces.push_back({cell, {}});
                          });
    context.poll();
  }
  std::vector<std::size_t> ranks;
  ranks.reserve(by_rank.size());
  for (const auto& each : by_rank) ranks.push_back(each.first);
  read_segments(context, stored, ranks, false, [&](std::size_t rank, std::string_view segment) {
    for (const auto [query, index] : by_rank.at(rank)) {
      Piece& piece = found[query].pieces[index];
      piece.data = extents_of(stored, segment, rank, found[query], piece.box.value());
    }
  });
  return found;
}

void visit_indexed_pieces(aio::Context& context, const store::Stored& stored,
                          const PieceVisitor& visit, std::vector<ShardFault>* faults) {
  const Manifest& manifest = stored.manifest;
  if (manifest.index.tilings.empty()) return;
  const format::PiecesByRank by_rank(manifest);
  std::vector<std::size_t> ranks(manifest.index.segments.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::mutex mutex;
  const auto take = [&](std::size_t rank, std::string_view segment) {
    std::vector<std::pair<std::size_t, Piece>> pieces;
    try {
      by_rank.for_each(rank, [&](std::size_t tensor, const Box& cell) {
        pieces.emplace_back(
            tensor, Piece{cell, extents_of(stored, segment, rank, manifest.tensors[tensor], cell)});
      });
    } catch (const Error& error) {
      if (faults == nullptr) throw;
      const std::lock_guard lock(mutex);
      faults->push_back({manifest.index.segments[rank].shard, error.fault(), false});
    }
    const std::lock_guard lock(mutex);
    for (auto& [tensor, piece] : pieces) visit(tensor, std::move(piece));
  };
  for (ShardFault& unread : read_segments(context, stored, ranks, faults != nullptr, take)) {
    if (faults != nullptr) faults->push_back(std::move(unread));
  }
}

Manifest with_all_pieces(aio::Context& context, const store::Stored& stored) {
  Manifest manifest = stored.manifest;
  visit_indexed_pieces(context, stored, [&](std::size_t tensor, Piece piece) {
    manifest.tensors[tensor].pieces.push_back(std::move(piece));
  });
  for (TensorInfo& tensor : manifest.tensors) {
    if (!std::exchange(tensor.tiling, std::nullopt)) continue;
    std::ranges::sort(tensor.pieces, [](const Piece& one, const Piece& other) {
      return one.box.value().start < other.box.value().start;
    });
  }
  manifest.index = {};
  return manifest;
}

std::vector<std::size_t> indexed_tensors_in(aio::Context& context, const store::Stored& stored,
                                            const format::PiecesByRank& pieces,
                                            const Extent& lost) {
  const Manifest& manifest = stored.manifest;
  const std::vector<Extent>& segments = manifest.index.segments;
  // A rank's shards follow each other, and its segment lies after all its pieces.
  const auto own = std::ranges::find_if(segments, [&](const Extent& segment) {
    return segment.size_bytes > 0 && segment.shard >= lost.shard;
  });
  if (own == segments.end() || manifest.shards[lost.shard].xor_parity) return {};
  const auto rank = static_cast<std::size_t>(own - segments.begin());
  const auto is_lost = [&](const Extent& extent) {
    return extent.shard == lost.shard && extent.offset < lost.offset + lost.size_bytes &&
           lost.offset < extent.offset + extent.size_bytes;
  };
  std::optional<std::string> segment;
  if (!is_lost(*own)) {
    read_segments(context, stored, {rank}, true,
                  [&](std::size_t /*rank*/, std::string_view bytes) { segment = bytes; });
  }
  std::vector<std::size_t> tensors;
  pieces.for_each(rank, [&](std::size_t tensor, const Box& cell) {
    try {
      if (segment && std::ranges::none_of(format::find_in_segment(*segment, manifest, rank,
                                                                  manifest.tensors[tensor], cell),
                                          is_lost)) {
        return;
      }
    } catch (const Error&) {} // a piece that cannot be found is lost too
    tensors.push_back(tensor);
  });
  return tensors;
}

} // namespace dscheckpoint::checkpoint
