#include "interop/zip/archive.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/crc32.hpp"
#include "interop/import/piece_load.hpp"
#include "interop/import/source_tree.hpp"

#include <algorithm>

namespace dscheckpoint::interop {

Archive::Archive(aio::Context& context, aio::Path path, Region file,
                 std::vector<zip::Entry> entries, bool has_crcs)
    : context_(context), path_(std::move(path)), file_(std::move(file)),
      entries_(std::move(entries)), starts_{0}, tensors_(entries_.size()), has_crcs_(has_crcs),
      inflater_(file_), crcs_(entries_.size()) {
  locate_entries();
  for (const zip::Entry& entry : entries_) {
    starts_.push_back(starts_.back() + entry.size_bytes);
    check_limit("the size of the zip entries", starts_.back(), limits::max_total_bytes);
  }
}

// The local headers are scattered through the file, so many are read at a time.
void Archive::locate_entries() {
  constexpr std::size_t least_batch = 16;
  constexpr std::size_t most_batch = 1024;
  for (std::span rest(entries_); !rest.empty();) {
    const std::span batch = rest.first(std::min(rest.size(), most_batch));
    rest = rest.subspan(batch.size());
    context_.report({"verify", 0, 0});
    std::vector<std::string> headers(batch.size());
    PieceLoad load(context_, checkpoint::Targets::fresh);
    for (std::size_t i = 0; i < batch.size(); ++i) {
      const std::uint64_t offset = batch[i].header_offset;
      const std::uint64_t size = zip::local_header_bytes(batch[i]);
      const bool is_batched = batch.size() >= least_batch && fits(offset, size, file_.size_bytes);
      const auto pieces =
          is_batched ? plain_pieces_of(file_.part(offset, size).data()) : std::vector<PlainPiece>();
      headers[i] = pieces.empty() ? file_.read_text(offset, size) : std::string(size, '\0');
      if (!pieces.empty()) load.add_bytes(pieces.front(), {headers[i].data(), size});
    }
    load.run();
    for (std::size_t i = 0; i < batch.size(); ++i) zip::locate(batch[i], headers[i]);
  }
}

std::size_t Archive::entry_at(std::uint64_t offset) const {
  return static_cast<std::size_t>(std::ranges::upper_bound(starts_, offset) - starts_.begin() - 1);
}

std::vector<PlainPiece> Archive::plain_pieces(std::uint64_t offset,
                                              std::uint64_t size_bytes) const {
  const std::size_t index = entry_at(offset);
  if (index == entries_.size() || entries_[index].deflated() ||
      offset + size_bytes > starts_[index + 1]) {
    return {};
  }
  std::vector<PlainPiece> pieces = plain_pieces_of(
      file_.part(entries_[index].data_offset + (offset - starts_[index]), size_bytes).data());
  if (pieces.size() != 1 || file_.offset != 0) return {};
  pieces.front().archive = has_crcs_ ? this : nullptr;
  pieces.front().entry = index;
  return pieces;
}

void Archive::note_read(std::size_t index, std::uint64_t file_offset,
                        std::span<const std::byte> bytes) const {
  const std::uint64_t offset = starts_[index] + (file_offset - entries_[index].data_offset);
  count(index, {offset, offset + bytes.size()}, bytes, false);
}

Region Archive::region(std::size_t index) const {
  return {shared_from_this(), starts_[index], entries_[index].size_bytes,
          entries_[index].deflated()};
}

void Archive::read(std::uint64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const std::size_t index = entry_at(offset);
    const std::span part =
        out.first(std::min<std::uint64_t>(out.size(), starts_.at(index + 1) - offset));
    read_entry(index, offset - starts_[index], part);
    if (has_crcs_) count(index, {offset, offset + part.size()}, part, false);
    offset += part.size();
    out = out.subspan(part.size());
  }
}

void Archive::read_entry(std::size_t index, std::uint64_t offset, std::span<std::byte> out) const {
  const zip::Entry& entry = entries_[index];
  if (!entry.deflated()) return file_.read(entry.data_offset + offset, out);
  parsing(path_, download_advice, [&] { inflater_.read(entry, offset, out); });
}

std::vector<Archive::Range> Archive::uncounted(Range range) const {
  std::vector<Range> gaps;
  auto next = counted_.upper_bound(range.first);
  std::uint64_t from = range.first;
  if (next != counted_.begin()) from = std::max(from, std::prev(next)->second);
  for (; next != counted_.end() && next->first < range.second; ++next) {
    gaps.emplace_back(from, next->first);
    from = next->second;
  }
  if (from < range.second) gaps.emplace_back(from, range.second);
  return gaps;
}

void Archive::count(std::size_t index, Range range, std::span<const std::byte> bytes,
                    bool surely) const {
  // A scattered view would make the record large. What is left out is read again at the end.
  constexpr std::size_t most_ranges = 1 << 16;
  std::unique_lock lock(mutex_);
  unjudged_.insert(index);
  const std::vector<Range> gaps = uncounted(range);
  if (gaps.empty() || (!surely && counted_.size() >= most_ranges + entries_.size())) return;
  Range merged = range;
  auto next = counted_.upper_bound(range.first);
  if (next != counted_.begin() && std::prev(next)->second >= range.first) --next;
  while (next != counted_.end() && next->first <= range.second) {
    merged = {std::min(merged.first, next->first), std::max(merged.second, next->second)};
    next = counted_.erase(next);
  }
  counted_.insert(merged);
  lock.unlock();
  std::uint32_t share = 0;
  for (const auto& [from, to] : gaps) {
    share ^=
        format::crc_share(bytes.subspan(from - range.first, to - from), starts_[index + 1] - to);
  }
  lock.lock();
  crcs_[index] ^= share;
}

std::optional<Fault> Archive::judge(std::size_t index) const {
  if (!has_crcs_) return std::nullopt;
  constexpr std::uint64_t step_bytes = 1 << 20;
  std::unique_lock lock(mutex_);
  const std::vector<Range> gaps = uncounted({starts_[index], starts_[index + 1]});
  lock.unlock();
  std::vector<std::byte> buffer;
  std::uint64_t reached = 0;
  for (const auto& [from, to] : gaps) {
    // One read may close many small gaps.
    for (reached = std::max(reached, from); reached < to; reached += buffer.size()) {
      context_.report({"verify", 0, 0});
      buffer.resize(std::min(step_bytes, gaps.back().second - reached));
      read_entry(index, reached - starts_[index], buffer);
      count(index, {reached, reached + buffer.size()}, buffer, true);
    }
  }
  lock.lock();
  if (crcs_[index] == entries_[index].crc) unjudged_.erase(index);
  return compare(index, crcs_[index]);
}

std::optional<Fault> Archive::compare(std::size_t index, std::uint32_t found) const {
  if (found == entries_[index].crc) return std::nullopt;
  Fault fault = zip::crc_fault(entries_[index], found);
  fault.path = to_utf8(path_);
  fault.tensors = tensors_[index];
  return fault;
}

void Archive::confirm(std::size_t index) const {
  if (std::optional<Fault> fault = judge(index)) throw Error(std::move(*fault));
}

void Archive::confirm_unused() const {
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    if (tensors_[index].empty()) confirm(index);
  }
}

void Archive::check_unchanged() const {
  std::vector<Fault> faults;
  std::unique_lock lock(mutex_);
  const std::set<std::size_t> touched = unjudged_;
  lock.unlock();
  for (const std::size_t index : touched) {
    if (std::optional<Fault> fault = judge(index)) faults.push_back(std::move(*fault));
  }
  file_.source->check_unchanged();
  if (!faults.empty()) throw Error(std::move(faults));
}

} // namespace dscheckpoint::interop
