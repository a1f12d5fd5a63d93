// Finding out which pages of a damaged shard are still sound, and in which of its copies.
#pragma once

#include "checkpoint/read/xor_row.hpp"
#include "dscheckpoint/aio.hpp"
#include "format/parity.hpp"
#include "store/manifest.hpp"

namespace dscheckpoint::checkpoint {

// Where a checkpoint keeps a shard, and under which names.
struct ShardCopy {
  store::Place directory;
  ShardInfo shard;
};

// The copies of one file, and for each page the copy that has it right.
class Patchwork {
public:
  explicit Patchwork(aio::Context& context) : context_(context) {}

  // Copies that are missing are passed over, but keep their number.
  void add_file(const store::Place& path);
  void add_shard(const ShardCopy& copy);
  void add_worked_out(const XorSource& others, std::size_t shard); // last; it has an XOR shard
  void close_files();                                              // the next read opens them again

  [[nodiscard]] std::uint64_t present_bytes() const { return present_bytes_; } // of all copies
  void expect(std::uint64_t size_bytes); // at first, all of it is lost

  // Reads a range from each copy in turn while part of it is lost. `is_sound` judges each `unit`.
  using Judge = std::function<bool(std::uint64_t offset, std::span<const std::byte> bytes)>;
  void search(std::uint64_t offset, std::span<std::byte> buffer, std::size_t unit,
              const Judge& is_sound);

  [[nodiscard]] bool has(std::uint64_t offset, std::uint64_t size_bytes) const;
  [[nodiscard]] std::uint64_t borrowed_bytes() const; // from other copies than the first
  [[nodiscard]] std::uint64_t worked_out_bytes() const;
  [[nodiscard]] std::uint64_t lost_bytes() const;
  void read(std::uint64_t offset, std::span<std::byte> out); // lost pages are zeros
  // One copy as it is. What it lacks, or cannot read, is zeros.
  void read_copy(std::size_t copy, std::uint64_t offset, std::span<std::byte> out);

  [[nodiscard]] std::size_t copy_count() const { return std::min(copies_.size(), worked_out_); }
  [[nodiscard]] const std::optional<Fault>& read_fault() const { return read_fault_; }

private:
  struct Copy {
    std::shared_ptr<store::Object> file;
    std::uint64_t size_bytes = 0;
    std::function<std::shared_ptr<store::Object>()> reopen; // null if `file` holds no descriptor
  };

  store::Object& object_of(std::size_t copy);

  aio::Context& context_;
  std::vector<Copy> copies_;
  std::uint64_t present_bytes_ = 0;
  std::size_t worked_out_ = SIZE_MAX; // its place among them
  std::vector<std::uint8_t> holders_;
  std::optional<Fault> read_fault_; // the first
};

inline constexpr std::size_t most_copies = 200;
inline constexpr std::size_t scan_chunk_bytes = std::size_t{4} << 20;

// A page counts as sound only if it matches a checksum: its own in the parity's table, or its
// block's.
class DamageScan {
public:
  // The first of `copies` is the shard itself. Parity files lie beside them. With
  // `others`, whose manifest holds `shard`, the last resort is to work it out from them.
  DamageScan(aio::Context& context, const ShardInfo& shard, const std::vector<ShardCopy>& copies,
             const XorSource* others = nullptr);

  void close_files();

  // Whether what is lost can be worked out from the parity.
  [[nodiscard]] bool enough() const;
  // The offsets of a column's lost pages in the shard, and of its sound pages in the parity.
  [[nodiscard]] std::vector<std::uint64_t> lost_in(std::uint64_t column) const;
  [[nodiscard]] std::vector<std::uint64_t> parity_for(std::uint64_t column) const;

  Patchwork content;
  Patchwork parity;

private:
  void search_pages();
  void search_blocks();

  aio::Context& context_;
  const ShardInfo& shard_;
  bool hopeless_ = false;
};

} // namespace dscheckpoint::checkpoint
