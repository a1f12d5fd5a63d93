#include "interop/import/piece_load.hpp"

#include "base/failure.hpp"
#include "base/function_sink.hpp"
#include "format/crc32.hpp"
#include "interop/zip/archive.hpp"

#include <algorithm>

namespace dscheckpoint::interop {

PieceLoad::Route PieceLoad::route(const PlainPiece& piece) {
  if (const Cover* cover = piece.file->cover()) {
    const auto entry = covered_.try_emplace(
        cover->stored.get(), CoveredLoad{cover, checkpoint::Load(*cover->stored, targets_)});
    return {entry.first->second.load, cover->extents(piece.offset, piece.size_bytes)};
  }
  const auto [number, is_new] = file_numbers_.try_emplace(piece.file, files_.size());
  if (is_new) files_.push_back(piece.file);
  return {plain_, {{number->second, piece.offset, piece.size_bytes}}};
}

void PieceLoad::add_piece(const TensorInfo& tensor, const PlainPiece& piece,
                          const std::optional<Box>& slice, const Target& target,
                          std::uint64_t offset) {
  auto [load, extents] = route(piece);
  load.clip(window_.first, window_.second);
  load.add_tensor({{}, tensor.dtype, tensor.shape, {{piece.box, std::move(extents)}}}, slice,
                  target, offset);
  load.clip(0, UINT64_MAX);
  if (&load != &plain_) covered_pieces_.push_back({&tensor.name, piece});
}

void PieceLoad::add_bytes(const PlainPiece& piece, Target target) {
  const auto [load, extents] = route(piece);
  load.add_bytes(extents, own_targets_.emplace_back(std::move(target)), 0);
}

void PieceLoad::watch(const PlainPiece& piece, Watcher watcher) {
  const auto [load, extents] = route(piece);
  load.watch(extents, own_targets_.emplace_back(std::make_shared<FunctionSink>(std::move(watcher)),
                                                0, piece.size_bytes));
}

void PieceLoad::count(const PlainPiece& piece) {
  if (piece.archive == nullptr) return;
  watch(piece, [piece](std::uint64_t offset, std::span<const std::byte> bytes) {
    piece.archive->note_read(piece.entry, piece.offset + offset, bytes);
  });
}

void PieceLoad::check_entry(const PlainPiece& piece) {
  if (piece.archive == nullptr) return;
  const auto [crc, is_new] = crcs_.try_emplace({piece.archive, piece.entry}, 0);
  if (!is_new) return;
  const zip::Entry& entry = piece.archive->entries()[piece.entry];
  watch({piece.file, entry.data_offset, entry.size_bytes},
        [&sum = crc->second, &entry](std::uint64_t offset, std::span<const std::byte> bytes) {
          sum ^= format::crc_share(bytes, entry.size_bytes - offset - bytes.size());
        });
}

// The manifest of a seal does not name the tensors of a private file, but the file's header does.
void PieceLoad::name_tensors_hit(Fault& fault) const {
  if (!fault.tensors.empty() || !fault.offset || fault.bytes_done) return;
  for (const auto& [tensor, piece] : covered_pieces_) {
    if (std::ranges::count(fault.files, piece.file->cover()->file->path) > 0 &&
        piece.offset < *fault.offset + fault.bytes_expected.value_or(0) &&
        *fault.offset < piece.offset + piece.size_bytes) {
      fault.tensors.push_back(*tensor);
    }
  }
}

void PieceLoad::run() {
  for (auto& entry : covered_) {
    CoveredLoad& part = entry.second;
    amending([&] { part.load.run(context_); },
             [&](Fault& fault) {
               part.cover->advise(fault);
               name_tensors_hit(fault);
             });
  }
  plain_.run(context_);
  std::vector<Fault> faults;
  for (const auto& [entry, crc] : crcs_) {
    if (auto fault = entry.first->compare(entry.second, crc)) faults.push_back(std::move(*fault));
  }
  if (!faults.empty()) throw Error(std::move(faults));
}

} // namespace dscheckpoint::interop
