#include "checkpoint/read/load.hpp"

#include "base/failure.hpp"
#include "checkpoint/read/small_files.hpp"
#include "device/copies.hpp"
#include "format/sealed.hpp"

namespace dscheckpoint::checkpoint {

template <class Deliver>
void Load::Want::for_each(std::uint64_t from, std::uint64_t to, Deliver deliver) const {
  const auto clipped = [&](std::uint64_t source, std::uint64_t place, std::uint64_t size) {
    const std::uint64_t begin = std::max(target_offset + place, window.first);
    const std::uint64_t end = std::min(target_offset + place + size, window.second);
    if (begin < end) deliver(source + (begin - target_offset - place), begin, end - begin);
  };
  overlap == nullptr ? clipped(from, from, to - from) : overlap->for_each(from, to, clipped);
}

void Load::add_tensor(const TensorInfo& tensor, const std::optional<Box>& slice,
                      const Target& target, std::uint64_t offset) {
  const std::uint64_t size_bytes = byte_size(tensor.dtype, slice ? slice->shape : tensor.shape);
  if (size_bytes > 0 && (offset >= window_.second || offset + size_bytes <= window_.first)) return;
  if (tensor.tiling) {
    queries_.push_back({&tensor, slice ? *slice : format::whole_box(tensor.shape)});
    return indexed_.push_back({slice, &target, offset, window_});
  }
  if (!slice && tensor.pieces.size() == 1 && !tensor.pieces.front().box) {
    return add_bytes(tensor.pieces.front().data, target, offset);
  }
  const Box whole = format::whole_box(tensor.shape);
  for (const Piece& piece : tensor.pieces) {
    auto overlap = format::Overlap::between(piece.box ? *piece.box : whole, slice ? *slice : whole,
                                            tensor.dtype);
    if (!overlap) continue;
    total_bytes_ += overlap->size_bytes();
    add_extents(piece.data, &overlaps_.emplace_back(std::move(*overlap)), target, offset,
                slice ? Kind::slice : Kind::whole);
  }
}

void Load::add_bytes(const std::vector<Extent>& extents, const Target& target,
                     std::uint64_t offset) {
  for (const Extent& extent : extents) total_bytes_ += extent.size_bytes;
  add_extents(extents, nullptr, target, offset, Kind::whole);
}

void Load::watch(const std::vector<Extent>& extents, const Target& target) {
  add_extents(extents, nullptr, target, 0, Kind::watched);
}

void Load::add_file(const FileInfo& file, const Target& target) {
  if (format::is_small(file)) return small_files_.push_back({&file, &target, window_});
  add_bytes(file.data, target, 0);
  std::uint64_t offset = 0;
  for (const Extent& extent : file.data) offset += extent.size_bytes;
  for (const std::size_t index : file.tensors) {
    const std::vector<TensorInfo>& tensors = stored_->manifest.tensors;
    const TensorInfo& tensor = tensors[tensors[index].alias_of.value_or(index)];
    add_tensor(tensor, std::nullopt, target, offset);
    offset += byte_size(tensor.dtype, tensor.shape);
  }
}

void Load::add_extents(const std::vector<Extent>& extents, const format::Overlap* overlap,
                       const Target& target, std::uint64_t offset, Kind kind) {
  std::uint64_t piece_offset = 0;
  for (const Extent& extent : extents) {
    if (extent.size_bytes > 0 &&
        (overlap == nullptr || overlap->touches(piece_offset, piece_offset + extent.size_bytes))) {
      jobs_[extent.shard].wants.push_back(
          {extent, piece_offset, overlap, &target, offset, kind, window_});
    }
    piece_offset += extent.size_bytes;
  }
}

void Load::add_indexed(aio::Context& context) {
  std::vector<TensorInfo> tensors = find_pieces(context, *stored_, queries_);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorInfo tensor = std::move(tensors[i]);
    const Indexed& request = indexed_[i];
    window_ = request.window;
    about_tensor(tensor.name,
                 [&] { add_tensor(tensor, request.slice, *request.target, request.offset); });
  }
}

void Load::run(aio::Context& context) {
  if (!indexed_.empty()) add_indexed(context);
  for (auto& [shard, job] : jobs_) job.may_lend = targets_ == Targets::fresh;
  if (stored_ != nullptr) return run_on_shards(context);
  std::vector<PlainJob> plain;
  for (auto& [file, job] : jobs_) {
    std::vector<Extent>& ranges = plain.emplace_back(PlainJob{files_->at(file), {}, &job}).ranges;
    for (const Want& want : job.wants) ranges.push_back(want.extent);
  }
  read_plain_files(context, plain, total_bytes_);
}

void Load::run_on_shards(aio::Context& context) {
  ReadPlan plan{.phase = "load", .total_bytes = total_bytes_};
  for (auto& [shard, job] : jobs_) plan.jobs.emplace_back(shard, &job);
  read_shards(context, *stored_, plan);
  for (const auto& [file, target, window] : small_files_) {
    const std::string content = read_small_file(context, *stored_, *file);
    const std::uint64_t end = std::min<std::uint64_t>(window.second, content.size());
    if (window.first >= end) continue;
    device::Copies copies;
    copies.write(*target, window.first, bytes_of(content).first(end).subspan(window.first));
    copies.wait();
  }
}

bool Load::Job::takes_much_of(std::uint64_t size_bytes) const {
  std::uint64_t whole_bytes = 0;
  for (const Want& want : wants)
    whole_bytes += want.kind == Kind::whole ? want.extent.size_bytes : 0;
  return whole_bytes >= size_bytes / 4;
}

std::vector<std::size_t> Load::Job::choose(const format::BlockTable& table) {
  std::map<std::size_t, std::vector<const Want*>> needed;
  for (const Want& want : wants) {
    const Extent& extent = want.extent;
    for (auto [index, last] = table.blocks_of(extent); index < last; ++index) {
      const auto [begin, end] = format::shared_range(extent, table.blocks[index]);
      const std::uint64_t from = want.piece_offset + (begin - extent.offset);
      const std::uint64_t to = from + (end - begin);
      bool wanted = want.overlap == nullptr || want.overlap->touches(from, to);
      if (wanted && want.window.second != UINT64_MAX) {
        wanted = false;
        want.for_each(from, to, [&](auto... /*range*/) { wanted = true; });
      }
      if (wanted) needed[index].push_back(&want);
    }
  }
  std::vector<std::size_t> chosen;
  for (auto& [block, served] : needed) {
    chosen.push_back(block);
    chosen_.push_back({std::move(served)});
  }
  return chosen;
}

std::span<std::byte> Load::Job::lend(std::size_t position, const format::BlockEntry& block) {
  if (!may_lend) return {};
  for (const Want* want : chosen_[position].wants) {
    const auto [begin, end] = format::shared_range(want->extent, block);
    if (end - begin != block.decoded_bytes) continue;
    const std::uint64_t from = want->piece_offset + (begin - want->extent.offset);
    std::span<std::byte> lent;
    want->for_each(from, from + block.decoded_bytes, [&](auto /*source*/, auto target, auto size) {
      if (size == block.decoded_bytes) lent = want->target->lend(target, size);
    });
    if (lent.empty()) continue;
    chosen_[position].lender = want;
    return lent;
  }
  return {};
}

std::uint64_t Load::Job::take(std::size_t position, const format::BlockEntry& block,
                              std::span<const std::byte> content) {
  std::uint64_t delivered = 0;
  device::Copies copies;
  for (const Want* want : chosen_[position].wants) {
    if (want == chosen_[position].lender) {
      delivered += content.size();
      continue;
    }
    const auto [begin, end] = format::shared_range(want->extent, block);
    const std::span bytes = content.subspan(begin - block.stream_offset, end - begin);
    const std::uint64_t from = want->piece_offset + (begin - want->extent.offset);
    want->for_each(from, from + bytes.size(), [&](auto source, auto target, auto size) {
      copies.write(*want->target, target, bytes.subspan(source - from, size));
      delivered += want->kind == Kind::watched ? 0 : size;
    });
  }
  copies.wait();
  return delivered;
}

} // namespace dscheckpoint::checkpoint
