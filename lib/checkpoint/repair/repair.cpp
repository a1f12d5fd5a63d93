#include "dscheckpoint/repair.hpp"

#include "aio/system.hpp"
#include "base/failure.hpp"
#include "checkpoint/read/sealed_shard.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "checkpoint/read/verify.hpp"
#include "checkpoint/repair/damage_scan.hpp"
#include "checkpoint/repair/manifest_backup.hpp"
#include "checkpoint/repair/shard_rebuild.hpp"
#include "checkpoint/write/writer.hpp"
#include "format/galois.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/sealed.hpp"
#include "format/xor_parity.hpp"
#include "store/saves.hpp"
#include "store/sealed.hpp"

#include <algorithm>

namespace dscheckpoint {
namespace checkpoint {
namespace {

// A draft is named as a shard of the checkpoint that it mends, with a number above any that a save
// gives. So it is deleted with that checkpoint, and does not look like the trace of another save.
constexpr std::uint64_t draft_bit = std::uint64_t{1} << 63U;

class Repair {
public:
  Repair(aio::Context& context, const aio::Path& directory, const std::vector<aio::Path>& copies)
      : context_(context), found_(open_or_recover(context, directory, copies)),
        stored_(found_.stored), store_(store::open(context, directory)) {
    for (const aio::Path& copy : copies) add_copy(copy);
  }

  RepairReport run() {
    clear_drafts();
    try {
      mend_all();
      if (!report_.ok()) clear_drafts(); // of a sealed file that was given up half way
    } catch (...) {
      clear_drafts();
      throw;
    }
    // Even with nothing replaced: an earlier repair may have been killed before its sync.
    store_->publish(stored_.manifest);
    return std::move(report_);
  }

private:
  struct Damaged {
    bool shard;
    bool parity;
  };

  void mend_all() {
    using Part = Finding::Part;
    const Verification found = verify_stored(context_, stored_);
    const std::vector<Fault>& faults = found.report.faults;
    for (std::size_t i = 0; i < faults.size(); ++i) {
      if (!found.findings[i].loses_bytes) throw Error(faults[i]);
      if (faults[i].kind == ErrorKind::io) context_.warn(faults[i].describe());
    }
    if (found_.unreadable) context_.warn(found_.fault.value().describe());
    if (found_.fault) restore_manifest(std::string(format::manifest_name));
    if (!found.shards_with_faults(Part::manifest_backup).empty()) {
      restore_manifest(format::backup_name(stored_.manifest.id));
    }
    const std::set<std::size_t> shards = found.shards_with_faults(Part::shard);
    const std::set<std::size_t> parities = found.shards_with_faults(Part::parity);
    for (const format::Unit& unit : order_units(shards)) {
      for (std::size_t index = unit.first_shard; index < unit.first_shard + unit.shard_count;
           ++index) {
        const std::optional<SealedPart> part = stored_.manifest.shards[index].sealed;
        if (part && part->offset == 0) mend_sealed_file(unit, shards);
        const Damaged damaged{!part && shards.contains(index), parities.contains(index)};
        const bool given_up = part && shards.contains(index) && !is_repaired(part->path);
        if ((damaged.shard || damaged.parity) && !given_up) mend_shard(index, damaged);
      }
    }
    for (std::size_t i = 0; i < faults.size(); ++i) {
      if (!is_repaired(name_of(found.findings[i]))) report_.faults.push_back(faults[i]);
    }
  }

  // A shard is worked out from the others last, when those have been mended.
  std::vector<format::Unit> order_units(const std::set<std::size_t>& damaged) {
    for (const std::size_t index : damaged) {
      if (format::xor_shard_for(stored_.manifest, index) && !scan_shard(index)->enough())
        needs_others_.insert(index);
    }
    std::vector<format::Unit> units = format::units_of(stored_.manifest.shards);
    std::stable_partition(units.begin(), units.end(), [&](const format::Unit& unit) {
      return needs_others_.lower_bound(unit.first_shard) ==
             needs_others_.lower_bound(unit.first_shard + unit.shard_count);
    });
    return units;
  }

  [[nodiscard]] bool is_repaired(const std::string& name) const {
    return std::ranges::find(report_.repaired, name) != report_.repaired.end();
  }

  [[nodiscard]] std::string name_of(const Finding& finding) const {
    const Manifest& manifest = stored_.manifest;
    if (finding.part == Finding::Part::manifest_backup) return format::backup_name(manifest.id);
    const ShardInfo& shard = manifest.shards[finding.shard];
    if (finding.part == Finding::Part::parity) return format::parity_name(shard.name);
    return shard.sealed ? shard.sealed->path : shard.name;
  }

  // A shard is known by its table's checksum, whatever a checkpoint that reuses it calls it.
  void add_copy(const aio::Path& copy) {
    if (format::is_in_place(stored_.manifest)) return add_plain_copy(copy);
    std::multimap<std::uint64_t, ShardInfo> theirs;
    try {
      const Recovered other = open_or_recover(context_, copy);
      for (const ShardInfo& shard : other.stored.manifest.shards) {
        theirs.emplace(shard.table_checksum.low, shard);
      }
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::damaged && error.kind() != ErrorKind::incomplete) throw;
    }
    bool related = stored_.manifest.shards.empty();
    for (const ShardInfo& shard : stored_.manifest.shards) {
      const auto same = theirs.find(shard.table_checksum.low);
      const ShardInfo& there = same == theirs.end() ? shard : same->second;
      if (!store::object_status(context_, copy / there.name)) continue;
      copies_[shard.name].push_back({copy, there});
      related = true;
    }
    if (related || found_.source.parent_path() == copy) return;
    throw Error(Fault{.cause = "it has no shard of this checkpoint",
                      .operation = "repair",
                      .path = to_utf8(copy),
                      .advice = "Name a copy of the directory; another save of the same tensors "
                                "has other bytes"});
  }

  // `seal` is where the copy's seal would be. It needs none, as ours vouches for each block.
  void add_plain_copy(const aio::Path& seal) {
    bool related = false;
    for (const ShardInfo& shard : stored_.manifest.shards) {
      copies_[shard.name].push_back({seal, shard});
      related = related || (shard.sealed && store::sealed_status(context_, seal, *shard.sealed));
    }
    if (!related)
      refuse("the copy has no file of this seal, such as {}",
             to_utf8(store::sealed_path(seal, stored_.manifest.shards.front().sealed.value())));
  }

  std::string new_draft_name() {
    std::uint64_t number = 0;
    aio::fill_random(std::as_writable_bytes(std::span(&number, 1)));
    return format::shard_name(stored_.manifest.id, number | draft_bit);
  }

  // Also those of an earlier repair that was killed. One that still runs then fails harmlessly.
  void clear_drafts() {
    std::set<std::string_view> needed;
    for (const ShardInfo& shard : stored_.manifest.shards) needed.insert(shard.name);
    store::tidying(context_, [&] {
      auto saves = store::list_saves(context_, stored_.directory);
      for (const std::string& name : saves[stored_.manifest.id].shards) {
        const std::string shard = to_utf8(from_utf8(name).replace_extension(".shard"));
        if (format::shard_number(shard).value_or(0) >= draft_bit && !needed.contains(shard)) {
          store_->remove(name);
        }
      }
    });
  }

  void replace(const std::string& draft, const std::string& name) {
    const std::optional<std::string> seal =
        found_.unreadable ? "" : store::read_seal(context_, stored_.directory);
    const bool same =
        found_.unreadable
            ? store::object_status(context_, store::manifest_path(stored_.directory)) ==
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
    store_->promote(draft, name, replacing);
    report_.repaired.push_back(name);
  }

  void restore_manifest(const std::string& name) {
    Manifest again;
    const std::string encoded = store::read_manifest_copy(context_, found_.source, again);
    if (again.id != stored_.manifest.id) {
      fail(ErrorKind::incomplete,
           text("{} was replaced during the repair", to_utf8(found_.source)));
    }
    const std::string draft = new_draft_name();
    write_manifest_copy(*store_->create(draft, {}), encoded);
    check_manifest_copy(context_, stored_.directory / draft, encoded);
    replace(draft, name);
    found_.seal = encoded.substr(0, format::manifest_seal_bytes);
    found_.unreadable.reset();
  }

  std::unique_ptr<DamageScan> scan_shard(std::size_t index) {
    constexpr unsigned most_failures = 16; // each try may read from every other shard
    const ShardInfo& shard = stored_.manifest.shards[index];
    std::vector<ShardCopy> all{{stored_.directory, shard}};
    std::ranges::copy(copies_[shard.name], std::back_inserter(all));
    const bool uses_others = needs_others_.contains(index) && failure_count_ < most_failures;
    auto scan =
        std::make_unique<DamageScan>(context_, shard, all, uses_others ? &stored_ : nullptr);
    if (uses_others && !scan->enough()) ++failure_count_;
    return scan;
  }

  // Returns false, with a fault, if the build cannot.
  bool check_can_code(const aio::Path& path) {
    if (format::galois::available()) return true;
    report_.faults.push_back({.kind = ErrorKind::damaged,
                              .cause = "this build lacks ISA-L, and cannot use or mend parity",
                              .operation = "repair",
                              .path = to_utf8(path),
                              .advice = "Repair it with a build that has it"});
    return false;
  }

  // If any of the shards that cover the file is damaged, all are written anew.
  void mend_sealed_file(const format::Unit& unit, const std::set<std::size_t>& damaged) {
    const std::size_t first = unit.first_shard;
    const std::vector<ShardInfo>& shards = stored_.manifest.shards;
    const SealedPart file = shards[first].sealed.value();
    const std::size_t end = first + unit.shard_count;
    if (damaged.lower_bound(first) == damaged.lower_bound(end)) return;
    const aio::Path path = store::sealed_path(stored_.directory, file);
    const std::string draft = format::sealed_name(new_draft_name());
    std::vector<std::string> frames;
    const auto out = store_->create(
        draft, {.bulk = true, .most_bytes = file.file_bytes, .exact = true, .depth = 8});
    std::uint64_t from_parity = 0;
    std::uint64_t from_copies = 0;
    for (std::size_t index = first; index < end; ++index) {
      const ShardInfo& shard = shards[index];
      const std::unique_ptr<DamageScan> scan = scan_shard(index);
      if (!scan->enough()) return give_up(*scan, path, shard);
      if (!scan->content.has(0, shard.size_bytes) && !check_can_code(path)) return;
      const auto frame = store_->create(frames.emplace_back(new_draft_name()), {});
      const auto both = split_sealed_shard(shard.sealed.value(), *frame, *out);
      from_parity += rebuild_shard(context_, *scan, shard, both.get(), nullptr);
      from_parity += scan->content.worked_out_bytes();
      from_copies += scan->content.borrowed_bytes();
    }
    out->finish();
    for (std::size_t index = first; index < end; ++index) {
      check_rebuilt(index, frames[index - first], draft);
    }
    const std::size_t reported = report_.repaired.size();
    for (std::size_t index = first; index < end; ++index) {
      replace(frames[index - first], shards[index].name);
    }
    replace(draft, file.name);
    report_.repaired.resize(reported);
    report_.repaired.push_back(file.path);
    report_.bytes_from_parity += from_parity;
    report_.bytes_from_copies += from_copies;
  }

  void mend_shard(std::size_t index, Damaged damaged) {
    const ShardInfo shard = stored_.manifest.shards[index];
    const aio::Path path = stored_.directory / shard.name;
    std::unique_ptr<DamageScan> scan = scan_shard(index);
    if (!scan->enough()) return give_up(*scan, path, shard);
    const bool coding = damaged.parity || !scan->content.has(0, shard.size_bytes);
    if (coding && !check_can_code(path)) {
      if (!damaged.shard || !scan->content.has(0, shard.size_bytes)) return;
      damaged.parity = false;
    }
    const std::string draft = new_draft_name();
    const std::string draft_parity = format::parity_name(draft);
    rebuild(*scan, shard, damaged, draft);
    scan.reset(); // Windows may not replace a file that is open
    if (damaged.shard) {
      check_rebuilt(index, draft);
      replace(draft, shard.name);
    }
    if (damaged.parity) {
      check_parity_file(context_, stored_, shard, draft_parity);
      replace(draft_parity, format::parity_name(shard.name));
    }
  }

  void rebuild(DamageScan& scan, const ShardInfo& shard, Damaged damaged,
               const std::string& draft) {
    if (!damaged.shard && !scan.content.has(0, shard.size_bytes)) {
      throw Error(scan.content.read_fault().value_or(
          damage_in(stored_.directory / shard.name, "it changed during the repair")));
    }
    const store::WriteHints hints{
        .bulk = true, .most_bytes = shard.size_bytes, .exact = true, .depth = 8};
    const auto content = damaged.shard ? store_->create(draft, hints) : nullptr;
    const auto parity =
        damaged.parity ? store_->create(format::parity_name(draft), {.bulk = true}) : nullptr;
    report_.bytes_from_parity += rebuild_shard(context_, scan, shard, content.get(), parity.get());
    if (!damaged.shard) return;
    report_.bytes_from_parity += scan.content.worked_out_bytes();
    report_.bytes_from_copies += scan.content.borrowed_bytes();
  }

  // The ordinary verification, with the manifest pointing at the new file for the while.
  void check_rebuilt(std::size_t index, const std::string& draft,
                     const std::string& sealed_draft = {}) {
    ShardInfo& entry = stored_.manifest.shards[index];
    const ShardInfo original = entry;
    entry.name = draft;
    if (entry.sealed) entry.sealed->name = sealed_draft;
    entry.parity.reset();
    std::vector<Fault> faults = verify_shards(context_, stored_, {index}).report.faults;
    entry = original;
    for (Fault& fault : faults) {
      fault.advice = text("{} was not replaced. Check the storage and the memory, then try again",
                          original.sealed ? original.sealed->path : original.name);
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
         .cause = shard.parity || shard.xor_parity
                      ? "beyond repair: more is lost than the parity makes up for"
                  : copied ? "beyond repair: the same part is damaged in every copy"
                           : "beyond repair: it was saved without parity",
         .operation = "repair",
         .path = to_utf8(path),
         .advice = "Repair it from another copy, or salvage the intact tensors"});
  }

  aio::Context& context_;
  Recovered found_;
  store::Stored& stored_;
  std::unique_ptr<store::Store> store_;
  std::map<std::string, std::vector<ShardCopy>> copies_; // by the name of our shard
  std::set<std::size_t> needs_others_;
  unsigned failure_count_ = 0; // of working such a shard out
  RepairReport report_;
};

} // namespace
} // namespace checkpoint

RepairReport repair(const std::filesystem::path& path, const RepairOptions& options) {
  check_limit("the number of copies", options.copies.size(), checkpoint::most_copies);
  aio::Context context(options.io);
  aio::Path directory = store::locate(context, path);
  std::vector<aio::Path> copies;
  copies.reserve(options.copies.size());
  for (const aio::Path& copy : options.copies) copies.push_back(store::locate(context, copy));
  const std::optional<aio::Path> seal = store::find_seal(context, directory);
  const bool is_folder = seal && seal->filename() == format::seal_suffix;
  if (seal &&
      !(is_folder &&
        store::read_seal(context, directory).value_or("").starts_with(format::manifest_opening))) {
    directory = *seal;
    for (aio::Path& copy : copies) copy = store::seal_path(copy, is_folder);
  }
  return context.with_statistics(
      [&] { return checkpoint::Repair(context, directory, copies).run(); });
}

} // namespace dscheckpoint
