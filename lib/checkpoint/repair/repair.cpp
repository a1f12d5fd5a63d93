#include "dscheckpoint/repair.hpp"

#include "aio/location.hpp"
#include "aio/paths.hpp"
#include "aio/system.hpp"
#include "base/failure.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "checkpoint/read/verify.hpp"
#include "checkpoint/repair/damage_scan.hpp"
#include "checkpoint/repair/manifest_backup.hpp"
#include "checkpoint/write/parity_writer.hpp"
#include "format/galois.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"

#include <algorithm>

namespace dscheckpoint {
namespace checkpoint {
namespace {

using limits::page_bytes;

// A new file is named as a shard of the checkpoint that it mends, with a number that no save gives.
// So it goes when that checkpoint does, and casts no doubt on which save is the committed one.
constexpr std::uint64_t scratch_bit = std::uint64_t{1} << 63U;

// Passes each sound run of the shard to `take`, and each lost run too, as zeros.
void read_sound_pages(aio::Context& context, DamageScan& scan, const ShardInfo& shard,
                      const std::function<void(std::uint64_t, std::span<const std::byte>)>& take) {
  const aio::Buffer chunk(std::min(scan_chunk_bytes, shard.size_bytes));
  for (std::uint64_t offset = 0; offset < shard.size_bytes; offset += chunk.size()) {
    context.report({"repair", offset, shard.size_bytes});
    const std::span bytes = chunk.bytes().first(std::min(chunk.size(), shard.size_bytes - offset));
    scan.content.read(offset, bytes);
    take(offset, bytes);
  }
}

// Writes the lost pages, and adds them to the coder, which then holds the original parity.
std::uint64_t recover_lost_pages(DamageScan& scan, const format::ParityShape& shape,
                                 format::ParityCoder& coder, aio::File& out) {
  const aio::Buffer known(shape.rows * page_bytes);
  const aio::Buffer solved(known.size());
  std::uint64_t total_bytes = 0;
  for (std::uint64_t column = 0; column < shape.columns(); ++column) {
    const std::vector<std::uint64_t> lost = scan.lost_in(column);
    if (lost.empty()) continue;
    const std::vector<std::uint64_t> sound = scan.parity_for(column);
    std::vector<format::ParityCoder::SoundPage> parity;
    for (std::size_t i = 0; i < lost.size(); ++i) {
      const std::span page = known.bytes().subspan(i * page_bytes, page_bytes);
      scan.parity.read(sound.at(i), page);
      parity.push_back({sound[i] / shape.row_bytes, page});
    }
    coder.recover(lost, parity, solved.bytes());
    for (std::size_t i = 0; i < lost.size(); ++i) {
      const std::span page = solved.bytes().subspan(i * page_bytes, page_bytes);
      out.write(lost[i], page);
      coder.add(lost[i], page);
    }
    total_bytes += lost.size() * page_bytes;
  }
  return total_bytes;
}

class Repair {
public:
  Repair(aio::Context& context, const aio::Path& directory, const std::vector<aio::Path>& copies)
      : context_(context), found_(open_or_recover(context, directory, copies)),
        stored_(found_.stored) {
    for (const aio::Path& copy : copies) add_copy(copy);
  }

  RepairReport run() {
    clear_scratch();
    try {
      mend_all();
    } catch (...) {
      clear_scratch();
      throw;
    }
    // Even with nothing replaced: an earlier repair may have been killed before its sync.
    aio::sync_directory(context_, stored_.directory);
    return std::move(report_);
  }

private:
  struct Damaged {
    bool shard;
    bool parity;
  };

  void mend_all() {
    const std::vector<Fault> faults = verify_stored(context_, stored_).faults;
    for (const Fault& fault : faults) {
      // Other than a failed read, an OS error says nothing against the bytes.
      if (fault.kind != ErrorKind::damaged && !fault.offset) throw Error(fault);
      if (fault.kind == ErrorKind::io) context_.warn(fault.describe());
    }
    const std::set<std::string> names = names_at_fault(faults);
    if (found_.unreadable) context_.warn(found_.fault.value().describe());
    if (found_.fault) restore_manifest(std::string(format::manifest_name));
    if (const std::string spare = format::backup_name(stored_.manifest.id); names.contains(spare)) {
      restore_manifest(spare);
    }
    for (std::size_t index = 0; index < stored_.manifest.shards.size(); ++index) {
      const std::string name = stored_.manifest.shards[index].name;
      const Damaged damaged{names.contains(name), names.contains(format::parity_name(name))};
      if (damaged.shard || damaged.parity) mend_shard(index, damaged);
    }
    for (const Fault& fault : faults) {
      const std::string name = to_utf8(from_utf8(fault.path).filename());
      if (std::ranges::find(report_.repaired, name) != report_.repaired.end()) continue;
      report_.faults.push_back(fault);
    }
  }

  // A shard is known by its table's checksum, whatever a checkpoint that reuses it calls it.
  void add_copy(const aio::Path& copy) {
    std::multimap<std::uint64_t, std::string> names;
    try {
      const Recovered other = open_or_recover(context_, copy);
      for (const ShardInfo& shard : other.stored.manifest.shards) {
        names.emplace(shard.table_checksum.low, shard.name);
      }
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::damaged && error.kind() != ErrorKind::incomplete) throw;
    }
    bool related = stored_.manifest.shards.empty();
    for (const ShardInfo& shard : stored_.manifest.shards) {
      const auto same = names.find(shard.table_checksum.low);
      const aio::Path path = copy / (same == names.end() ? shard.name : same->second);
      if (!aio::status_if_present(context_, path)) continue;
      copies_[shard.name].push_back(path);
      related = true;
    }
    if (related || found_.source.parent_path() == copy) return;
    throw Error(Fault{.cause = "it has no shard of this checkpoint",
                      .operation = "repair",
                      .path = to_utf8(copy),
                      .advice = "Name a copy of the directory; another save of the same tensors "
                                "has other bytes"});
  }

  aio::Path claim_scratch() {
    std::uint64_t number = 0;
    aio::fill_random(std::as_writable_bytes(std::span(&number, 1)));
    return stored_.directory / format::shard_name(stored_.manifest.id, number | scratch_bit);
  }

  // Also those of an earlier repair that was killed. One that still runs then fails harmlessly.
  void clear_scratch() {
    std::set<std::string_view> needed;
    for (const ShardInfo& shard : stored_.manifest.shards) needed.insert(shard.name);
    tidying(context_, [&] {
      auto saves = list_saves(context_, stored_.directory);
      for (const std::string& name : saves[stored_.manifest.id].shards) {
        const std::string shard = to_utf8(from_utf8(name).replace_extension(".shard"));
        if (format::shard_number(shard).value_or(0) >= scratch_bit && !needed.contains(shard)) {
          aio::discard_file(context_, stored_.directory / name);
        }
      }
    });
  }

  void replace(const aio::Path& scratch, const std::string& name) {
    const std::optional<std::string> seal =
        found_.unreadable ? "" : read_seal(context_, stored_.directory);
    const bool same = found_.unreadable
                          ? aio::status_if_present(context_, manifest_path(stored_.directory)) ==
                                found_.unreadable
                          : seal.value_or("") == found_.seal;
    if (!same) {
      throw Error(Fault{.kind = ErrorKind::incomplete,
                        .cause = "the checkpoint was replaced or removed during the repair",
                        .operation = "repair",
                        .path = to_utf8(stored_.directory),
                        .advice = "Verify it again"});
    }
    const bool replacing = seal || name != format::manifest_name;
    aio::rename_checked(context_, scratch, stored_.directory / name, replacing);
    report_.repaired.push_back(name);
  }

  void restore_manifest(const std::string& name) {
    Manifest again;
    const std::string encoded = read_manifest_copy(context_, found_.source, again);
    if (again.id != stored_.manifest.id) {
      fail(ErrorKind::incomplete,
           text("{} was replaced during the repair", to_utf8(found_.source)));
    }
    const aio::Path scratch = claim_scratch();
    write_manifest_copy(context_, scratch, encoded, true);
    replace(scratch, name);
    found_.seal = encoded.substr(0, format::manifest_seal_bytes);
    found_.unreadable.reset();
  }

  void mend_shard(std::size_t index, Damaged damaged) {
    const ShardInfo shard = stored_.manifest.shards[index];
    std::vector<aio::Path> paths{stored_.directory / shard.name};
    std::ranges::copy(copies_[shard.name], std::back_inserter(paths));
    std::optional<DamageScan> scan(std::in_place, context_, shard, paths);
    if (!scan->enough()) return give_up(*scan, paths.front(), shard);
    const bool coding = damaged.parity || !scan->content.has(0, shard.size_bytes);
    if (coding && !format::galois::available()) {
      report_.faults.push_back({.kind = ErrorKind::damaged,
                                .cause = "this build lacks ISA-L, and cannot use or mend parity",
                                .operation = "repair",
                                .path = to_utf8(paths.front()),
                                .advice = "Repair it with a build that has it"});
      if (!damaged.shard || !scan->content.has(0, shard.size_bytes)) return;
      damaged.parity = false;
    }
    const aio::Path scratch = claim_scratch();
    const std::string scratch_parity = format::parity_name(to_utf8(scratch.filename()));
    rebuild(*scan, shard, damaged.shard ? scratch : aio::Path(),
            damaged.parity ? stored_.directory / scratch_parity : aio::Path());
    scan.reset(); // Windows may not replace a file that is open
    if (damaged.shard) {
      check_rebuilt(index, scratch);
      replace(scratch, shard.name);
    }
    if (damaged.parity) {
      check_parity_file(context_, stored_, shard, scratch_parity);
      replace(stored_.directory / scratch_parity, format::parity_name(shard.name));
    }
  }

  // Writes the shard, its parity, or both: an empty path is not wanted.
  void rebuild(DamageScan& scan, ShardInfo shard, const aio::Path& shard_path,
               const aio::Path& parity_path) {
    std::optional<ParityWriter> parity;
    const bool whole = scan.content.has(0, shard.size_bytes);
    if (!whole || !parity_path.empty()) parity.emplace(format::ParityShape::of(shard));
    std::optional<aio::File> out;
    if (!shard_path.empty()) {
      out.emplace(context_, shard_path, aio::Access::create, aio::Caching::direct);
      out->reserve(shard.size_bytes, true);
    } else if (!whole) {
      throw Error(scan.content.read_fault().value_or(
          damage_in(stored_.directory / shard.name, "it changed during the repair")));
    }
    read_sound_pages(context_, scan, shard, [&](std::uint64_t offset, auto bytes) {
      if (out) out->write(offset, bytes);
      if (parity) parity->coder.add(offset, bytes);
    });
    if (out) {
      if (!whole) {
        report_.bytes_from_parity +=
            recover_lost_pages(scan, format::ParityShape::of(shard), parity.value().coder, *out);
      }
      report_.bytes_from_copies += scan.content.borrowed_bytes();
      out->sync();
      out->close();
    }
    if (!parity_path.empty()) parity.value().write(context_, parity_path, shard);
  }

  // The ordinary verification, with the manifest pointing at the new file for the while.
  void check_rebuilt(std::size_t index, const aio::Path& scratch) {
    ShardInfo& entry = stored_.manifest.shards[index];
    const ShardInfo original = entry;
    entry.name = to_utf8(scratch.filename());
    entry.parity.reset();
    std::vector<Fault> faults = verify_shards(context_, stored_, {index}).faults;
    entry = original;
    for (Fault& fault : faults) {
      fault.advice = text("{} was not replaced. Check the storage and the memory, then try again",
                          original.name);
    }
    if (!faults.empty()) throw Error(std::move(faults));
  }

  void give_up(const DamageScan& scan, const aio::Path& path, const ShardInfo& shard) {
    for (const Patchwork* file : {&scan.content, &scan.parity}) {
      if (file->read_fault()) report_.faults.push_back(*file->read_fault());
    }
    if (!report_.faults.empty() && report_.faults.back().kind == ErrorKind::io) return;
    const bool copied = scan.content.copy_count() > 1;
    report_.faults.push_back(
        {.kind = ErrorKind::damaged,
         .cause = shard.parity ? "beyond repair: more is lost than the parity makes up for"
                  : copied     ? "beyond repair: the same part is damaged in every copy"
                               : "beyond repair: it was saved without parity",
         .operation = "repair",
         .path = to_utf8(path),
         .advice = "Repair it from another copy, or salvage the intact tensors"});
  }

  aio::Context& context_;
  Recovered found_;
  Stored& stored_;
  std::map<std::string, std::vector<aio::Path>> copies_; // by the name of our shard
  RepairReport report_;
};

} // namespace
} // namespace checkpoint

RepairReport repair(const std::filesystem::path& path, const RepairOptions& options) {
  check_limit("the number of copies", options.copies.size(), checkpoint::most_copies);
  aio::Context context(options.io);
  const aio::Path directory = aio::locate(context, path);
  std::vector<aio::Path> copies;
  copies.reserve(options.copies.size());
  for (const aio::Path& copy : options.copies) copies.push_back(aio::locate(context, copy));
  return context.with_statistics(
      [&] { return checkpoint::Repair(context, directory, copies).run(); });
}

} // namespace dscheckpoint
