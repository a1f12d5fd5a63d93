#include "dscheckpoint/repair.hpp"

#include "base/failure.hpp"
#include "checkpoint/read/sealed_shard.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "checkpoint/repair/diagnosis.hpp"
#include "checkpoint/repair/drafts.hpp"
#include "checkpoint/repair/mending_plan.hpp"
#include "format/galois.hpp"
#include "format/names.hpp"
#include "format/sealed.hpp"
#include "store/sealed.hpp"
#include "store/sealed_keeping.hpp"
#include "store/sealed_scope.hpp"

#include <algorithm>

namespace dscheckpoint {
namespace checkpoint {
namespace {

enum class Standing {
  named,  // it is all that the user named, so a copy that has none of it is a mistake
  shared, // the named folder has both a seal and a checkpoint, and a copy may have only one
  inner,  // it lies in the named folder, where a save may be at work, so only damage is touched
};

class Repair {
public:
  Repair(aio::Context& context, const store::Place& directory,
         const std::vector<store::Place>& copies, bool force, Standing standing)
      : context_(context), found_(open_or_recover(context, directory, copies)),
        stored_(found_.stored), drafts_(context, found_), force_(force), standing_(standing) {
    for (const store::Place& copy : copies) {
      format::is_in_place(stored_.manifest) ? add_plain_copy(copy) : add_copy(copy);
    }
  }

  RepairReport run() {
    const Verification found = verify_stored(context_, stored_);
    if (standing_ == Standing::inner && found.report.ok() && !found_.fault) return {};
    store::sync_after_killed_repair(context_, stored_);
    drafts_.clear();
    try {
      mend_all(found);
      // Even with nothing replaced: an earlier repair may have been killed before its sync.
      publish();
    } catch (...) {
      if (small_drafts_.empty()) drafts_.clear(); // else they tell the next repair what to sync
      throw;
    }
    return std::move(report_);
  }

private:
  void mend_all(const Verification& found) {
    using Part = Finding::Part;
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
    MendingPlan plan(context_, stored_, found, sources_);
    const std::set<std::size_t> shards = found.shards_with_faults(Part::shard);
    for (const SuspectFile& file : plan.suspect_files()) mend_file(plan, file, shards);
    for (const std::size_t index : shards) {
      if (stored_.manifest.shards[index].sealed) continue;
      plan.is_pack(index) ? mend_pack(plan, index) : mend_shard(plan, index);
    }
    for (const std::size_t index : found.shards_with_faults(Part::parity)) {
      // A shard that is beyond repair has been reported already.
      if (!shards.contains(index) || plan.mended(index) != nullptr) mend_parity(plan, index);
    }
    for (std::size_t i = 0; i < faults.size(); ++i) {
      if (!settled_.contains(name_of(stored_.manifest, found.findings[i]))) {
        report_.faults.push_back(faults[i]);
      }
    }
    std::stable_partition(report_.faults.begin(), report_.faults.end(),
                          [](const Fault& fault) { return fault.kind != ErrorKind::flagged; });
  }

  void note_repaired(const std::string& name) {
    report_.repaired.push_back(name);
    settled_.insert(name);
  }

  void count_bytes(const MendedShard& shard) {
    report_.bytes_from_parity += shard.bytes_from_parity();
    report_.bytes_from_copies += shard.bytes_from_copies();
  }

  // A shard is known by its table's checksum, whatever a checkpoint that reuses it calls it.
  void add_copy(const store::Place& copy) {
    std::multimap<std::uint64_t, ShardInfo> theirs;
    try {
      const Recovered other = open_or_recover(context_, copy);
      for (const ShardInfo& shard : other.stored.manifest.shards) {
        theirs.emplace(shard.table_checksum.low, shard);
      }
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::damaged && error.kind() != ErrorKind::incomplete) throw;
    }
    bool related = standing_ != Standing::named || stored_.manifest.shards.empty();
    for (const ShardInfo& shard : stored_.manifest.shards) {
      const auto same = theirs.find(shard.table_checksum.low);
      const ShardInfo& there = same == theirs.end() ? shard : same->second;
      if (!store::object_status(context_, copy / there.name)) continue;
      sources_.shards[shard.name].push_back({copy, there});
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
  void add_plain_copy(const store::Place& seal) {
    sources_.seals.push_back(seal);
    for (const ShardInfo& shard : stored_.manifest.shards) {
      sources_.shards[shard.name].push_back({seal, shard});
    }
    const std::vector<FileInfo>& files = stored_.manifest.files;
    const auto is_there = [&](const FileInfo& file) {
      return store::sealed_status(context_, seal, format::whole_part(file)).has_value();
    };
    if (standing_ != Standing::named || files.empty() || std::ranges::any_of(files, is_there))
      return;
    refuse("the copy has no file of this seal, such as {}",
           to_utf8(store::sealed_path(seal, format::whole_part(files.front()))));
  }

  void restore_manifest(const std::string& name) {
    drafts_.restore_manifest(name);
    note_repaired(name);
  }

  // Moves each mended file from its own name to its path.
  void publish() {
    Manifest waiting{.id = stored_.manifest.id, .shards = stored_.manifest.shards};
    for (const SealedPart& file : small_drafts_) waiting.shards.push_back({.sealed = file});
    const auto is_blocked = [&](const ShardInfo& shard) {
      return shard.sealed && store::obstacle_to(context_, stored_.directory, *shard.sealed);
    };
    // Publishing would stop at an obstacle that has been reported already.
    if (is_blocked_) std::erase_if(waiting.shards, is_blocked);
    for (const SealedPart& file : format::sealed_files(waiting)) {
      if (store::object_status(context_, stored_.directory / file.name) &&
          !store::obstacle_to(context_, stored_.directory, file)) {
        drafts_.access().make_folders(file);
      }
    }
    store::publish_keeping(context_, stored_.directory, waiting, report_.kept);
  }

  void mend_file(MendingPlan& plan, const SuspectFile& file, const std::set<std::size_t>& damaged) {
    const store::Place path = store::sealed_path(stored_.directory, file.part);
    if (const auto sign = force_ ? std::nullopt : plan.sign_of_edit(file)) {
      report_.edited.push_back(file.part.path);
      settled_.insert(file.part.path);
      return report_.faults.push_back({.kind = ErrorKind::flagged,
                                       .cause = *sign + ", so it was left as it is",
                                       .operation = "repair",
                                       .path = to_utf8(path),
                                       .files = {file.part.path},
                                       .advice = edit_advice(stored_)});
    }
    const std::size_t first = file.unit.first_shard;
    const std::size_t end = first + file.unit.shard_count;
    for (auto index = damaged.lower_bound(first); index != damaged.lower_bound(end); ++index) {
      if (plan.mended(*index) == nullptr) return report_.faults.push_back(plan.why_not(*index));
    }
    const bool differs = plan.differs(file);
    std::optional<Fault> obstacle =
        differs ? store::obstacle_to(context_, stored_.directory, file.part) : std::nullopt;
    if (obstacle) {
      is_blocked_ = true;
      obstacle->kind = ErrorKind::damaged;
      obstacle->operation = "repair";
      obstacle->advice = "Move it away, then repair again";
      return report_.faults.push_back(std::move(*obstacle));
    }
    if (file.small_file) return mend_small_file(plan, *file.small_file);
    mend_sealed_file(plan, file, differs);
  }

  // The header and the table of each of its shards are written anew, and the file if it differs.
  void mend_sealed_file(MendingPlan& plan, const SuspectFile& file, bool differs) {
    const std::size_t first = file.unit.first_shard;
    const std::vector<ShardInfo>& shards = stored_.manifest.shards;
    const Drafts::Wanted wanted = drafts_.access().for_file(file.part, first);
    const std::string draft = differs ? format::sealed_name(drafts_.new_name()) : file.part.name;
    const store::WriteHints hints{
        .bulk = true, .most_bytes = file.part.file_bytes, .exact = true, .depth = 8};
    std::vector<std::pair<std::string, Drafts::Wanted>> frames;
    {
      const auto out = differs ? drafts_.store().create(draft, hints) : nullptr;
      for (std::size_t index = first; index < first + file.unit.shard_count; ++index) {
        MendedShard& mended = sound_shard(plan, index);
        frames.emplace_back(drafts_.new_name(), drafts_.access().for_shard(index));
        const auto frame = drafts_.store().create(frames.back().first, {});
        mended.write(split_sealed_shard(shards[index].sealed.value(), *frame, out.get()).get(),
                     nullptr);
        count_bytes(mended);
      }
      if (out) out->finish();
    }
    for (std::size_t i = 0; i < frames.size(); ++i)
      check_rebuilt(first + i, frames[i].first, draft);
    for (std::size_t i = 0; i < frames.size(); ++i) {
      drafts_.promote(frames[i].first, shards[first + i].name, frames[i].second);
      if (!differs) note_repaired(shards[first + i].name);
    }
    settled_.insert(file.part.path);
    if (!differs) return;
    drafts_.access().give(wanted, draft, file.part.path);
    drafts_.promote(draft, file.part.name, std::nullopt);
    note_repaired(file.part.path);
  }

  void mend_small_file(MendingPlan& plan, std::size_t index) {
    SealedPart part = format::whole_part(stored_.manifest.files[index]);
    const std::optional<SmallOriginal> original = plan.original_small_file(index);
    if (!original) {
      return report_.faults.push_back(
          plan.why_no_copy(store::sealed_path(stored_.directory, part)));
    }
    const Drafts::Wanted wanted = drafts_.access().for_file(part, std::nullopt);
    part.name = format::sealed_name(drafts_.new_name());
    write_checked(part.name, bytes_of(original->content));
    drafts_.access().give(wanted, part.name, part.path);
    (original->from_copy ? report_.bytes_from_copies : report_.bytes_from_parity) +=
        part.size_bytes;
    note_repaired(part.path);
    small_drafts_.push_back(std::move(part));
  }

  void mend_pack(MendingPlan& plan, std::size_t index) {
    const std::string& name = stored_.manifest.shards[index].name;
    const std::optional<std::vector<std::byte>> bytes = plan.original_pack(index);
    if (!bytes) return report_.faults.push_back(plan.why_no_copy(stored_.directory / name));
    const Drafts::Wanted wanted = drafts_.access().for_shard(index);
    const std::string draft = drafts_.new_name();
    write_checked(draft, *bytes);
    drafts_.promote(draft, name, wanted);
    note_repaired(name);
  }

  void write_checked(const std::string& draft, std::span<const std::byte> bytes) {
    {
      const auto out = drafts_.store().create(draft, {});
      if (!bytes.empty()) out->append(bytes);
      out->finish();
    }
    const auto object = drafts_.store().open(draft, {.from_storage = true});
    if (object && std::ranges::equal(bytes_of(object->read_start(bytes.size() + 1)), bytes)) return;
    throw Error(damage_in(stored_.directory / draft, "it does not read back as it was written"));
  }

  // For a shard that the verification or the plan has vouched for.
  static MendedShard& sound_shard(MendingPlan& plan, std::size_t index) {
    if (MendedShard* mended = plan.mended(index)) return *mended;
    throw Error(plan.why_not(index));
  }

  void mend_shard(MendingPlan& plan, std::size_t index) {
    MendedShard* mended = plan.mended(index);
    if (mended == nullptr) return report_.faults.push_back(plan.why_not(index));
    const ShardInfo& shard = stored_.manifest.shards[index];
    const Drafts::Wanted wanted = drafts_.access().for_shard(index);
    const std::string draft = drafts_.new_name();
    const store::WriteHints hints{
        .bulk = true, .most_bytes = shard.size_bytes, .exact = true, .depth = 8};
    mended->write(drafts_.store().create(draft, hints).get(), nullptr);
    check_rebuilt(index, draft);
    drafts_.promote(draft, shard.name, wanted);
    count_bytes(*mended);
    note_repaired(shard.name);
  }

  void mend_parity(MendingPlan& plan, std::size_t index) {
    const ShardInfo& shard = stored_.manifest.shards[index];
    const std::string name = format::parity_name(shard.name);
    if (!format::galois::available()) {
      return report_.faults.push_back(lacks_coding(stored_.directory / name));
    }
    MendedShard& mended = sound_shard(plan, index);
    const Drafts::Wanted wanted = drafts_.access().for_parity(index);
    const std::string draft = format::parity_name(drafts_.new_name());
    mended.write(nullptr, drafts_.store().create(draft, {.bulk = true}).get());
    check_parity_file(context_, stored_, shard, draft);
    drafts_.promote(draft, name, wanted);
    note_repaired(name);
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

  aio::Context& context_;
  Recovered found_;
  store::Stored& stored_;
  Drafts drafts_;
  bool force_;
  Standing standing_;
  RepairSources sources_;
  std::set<std::string> settled_; // the files whose faults are mended, or reported as an edit
  std::vector<SealedPart> small_drafts_; // the mended small files, named as their drafts
  bool is_blocked_ = false; // something that is no file is at the path of a sealed file
  RepairReport report_;
};

// Adds the report on what lies at `prefix` inside the sealed folder.
void add_inner_report(RepairReport& all, RepairReport inner, const std::string& prefix) {
  for (const std::string& name : inner.repaired) all.repaired.push_back(prefix + name);
  for (const std::string& name : inner.edited) all.edited.push_back(prefix + name);
  for (const KeptFile& kept : inner.kept) all.kept.push_back({prefix + kept.file, kept.path});
  std::ranges::move(inner.faults, std::back_inserter(all.faults));
  all.bytes_from_parity += inner.bytes_from_parity;
  all.bytes_from_copies += inner.bytes_from_copies;
}

// The same for the repair that `work` makes in `directory`, whose failure does not stop the others.
void add_outcome(aio::Context& context, RepairReport& all, const store::Place& directory,
                 const std::string& prefix, const std::function<RepairReport()>& work) {
  try {
    add_inner_report(all, work(), prefix);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::interrupted) throw;
    // A save that is running or was abandoned, or a step that has just been deleted, is no damage.
    const std::unique_ptr<store::Store> place = store::open(context, directory);
    if (error.kind() == ErrorKind::incomplete &&
        (place->presence() != store::Presence::present ||
         std::ranges::none_of(store::commits(context, directory)->saves(),
                              &store::SaveTrace::committed))) {
      return;
    }
    std::ranges::copy(error.faults(), std::back_inserter(all.faults));
  }
}

// Repairs a checkpoint, or a sealed file or folder with all that has its own checksums inside it.
RepairReport repair_path(aio::Context& context, const store::Place& path,
                         const std::vector<store::Place>& copies, bool force, Standing standing) {
  const std::optional<store::Place> seal = store::find_seal(context, path);
  const bool is_folder = seal && seal->filename() == format::seal_suffix;
  if (!seal) return Repair(context, path, copies, force, standing).run();
  const bool has_checkpoint =
      is_folder && store::holds_checkpoint(context, path, store::open(context, path)->list());
  if (has_checkpoint && standing == Standing::named) standing = Standing::shared;
  std::vector<store::Place> seals;
  seals.reserve(copies.size());
  for (const store::Place& copy : copies) seals.push_back(store::seal_path(copy, is_folder));
  const auto repair_seal = [&] { return Repair(context, *seal, seals, force, standing).run(); };
  RepairReport report = has_checkpoint ? RepairReport() : repair_seal();
  if (!is_folder) return report;
  if (has_checkpoint) {
    add_outcome(context, report, *seal, "", repair_seal);
    add_outcome(context, report, path, "",
                [&] { return Repair(context, path, copies, force, standing).run(); });
  }
  for (const aio::Path& found : store::list_seal_contents(context, path).inner) {
    const store::Place inner(found);
    const aio::Path relative = found.lexically_relative(path);
    std::vector<store::Place> inner_copies;
    for (const store::Place& copy : copies) {
      if (store::open(context, copy / relative)->presence() != store::Presence::absent) {
        inner_copies.push_back(copy / relative);
      }
    }
    const bool is_file = store::find_seal(context, inner) == store::seal_path(inner, false);
    std::string prefix;
    for (const aio::Path& part : is_file ? relative.parent_path() : relative) {
      prefix += to_utf8(part) + '/';
    }
    add_outcome(context, report, store::find_seal(context, inner).value_or(inner), prefix,
                [&] { return repair_path(context, inner, inner_copies, force, Standing::inner); });
  }
  return report;
}

} // namespace
} // namespace checkpoint

RepairReport repair(const std::filesystem::path& path, const RepairOptions& options) {
  check_limit("the number of copies", options.copies.size(), checkpoint::most_copies);
  aio::Context context(options.io);
  const store::Place located = store::locate(context, path);
  store::refuse_plain_objects(context, located, "repair");
  std::vector<store::Place> copies;
  copies.reserve(options.copies.size());
  for (const aio::Path& copy : options.copies) copies.push_back(store::locate(context, copy));
  return context.with_statistics([&] {
    return checkpoint::repair_path(context, located, copies, options.force,
                                   checkpoint::Standing::named);
  });
}

} // namespace dscheckpoint
