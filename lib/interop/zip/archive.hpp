// The entries of a zip file as a Source that checks their CRCs on the bytes that it hands out.
#pragma once

#include "aio/context.hpp"
#include "interop/import/plain_pieces.hpp"
#include "interop/zip/inflater.hpp"

#include <set>

namespace dscheckpoint::interop {

// Its offsets run through the decoded entries, one after another. A CRC can be judged only when all
// of its entry has been read, so check_unchanged() reads the rest of each entry that has been
// touched, and then compares. Each byte counts only the first time that it is read.
class Archive final : public FileBackedSource, public std::enable_shared_from_this<Archive> {
public:
  // `entries` are those of zip::read_directory(file).
  Archive(aio::Context& context, aio::Path path, Region file, std::vector<zip::Entry> entries,
          bool has_crcs);

  [[nodiscard]] const std::vector<zip::Entry>& entries() const { return entries_; }
  [[nodiscard]] std::uint64_t size_bytes() const { return starts_.back(); }
  [[nodiscard]] Region region(std::size_t index) const;

  // Throws if the entry is damaged.
  void confirm(std::size_t index) const;
  // For errors, and for confirm_unused().
  void note_tensor(std::size_t index, const std::string& name) { tensors_[index].push_back(name); }
  // Without a tensor that reads from it, an archive would never be asked to check itself.
  void confirm_unused() const;

  void read(std::uint64_t offset, std::span<std::byte> out) const override;
  void check_unchanged() const override;

  [[nodiscard]] std::vector<PlainPiece> plain_pieces(std::uint64_t offset,
                                                     std::uint64_t size_bytes) const override;
  // Counts bytes of a stored entry that have been read from the file by other means.
  void note_read(std::size_t index, std::uint64_t file_offset,
                 std::span<const std::byte> bytes) const;
  // Returns the fault of an entry whose bytes have the CRC `found`, unless that is the right one.
  [[nodiscard]] std::optional<Fault> compare(std::size_t index, std::uint32_t found) const;

private:
  using Range = std::pair<std::uint64_t, std::uint64_t>; // [first, second)

  void locate_entries();
  [[nodiscard]] std::size_t entry_at(std::uint64_t offset) const;
  void read_entry(std::size_t index, std::uint64_t offset, std::span<std::byte> out) const;
  void count(std::size_t index, Range range, std::span<const std::byte> bytes, bool surely) const;
  [[nodiscard]] std::vector<Range> uncounted(Range range) const;
  [[nodiscard]] std::optional<Fault> judge(std::size_t index) const;

  aio::Context& context_;
  aio::Path path_;
  Region file_;
  std::vector<zip::Entry> entries_;
  std::vector<std::uint64_t> starts_; // of each entry, and then the end
  std::vector<std::vector<std::string>> tensors_;
  bool has_crcs_;
  mutable zip::Inflater inflater_;

  mutable std::mutex mutex_;                               // for the rest
  mutable std::map<std::uint64_t, std::uint64_t> counted_; // disjoint ranges that do not touch
  mutable std::vector<std::uint32_t> crcs_;                // the XOR of the shares of those ranges
  mutable std::set<std::size_t>
      unjudged_; // the entries that have been touched and not yet found sound
};

} // namespace dscheckpoint::interop
