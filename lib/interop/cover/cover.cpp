#include "interop/cover/cover.hpp"

#include "base/failure.hpp"
#include "checkpoint/read/shard_reader.hpp"
#include "format/endian.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/sealed.hpp"
#include "interop/cover/spellings.hpp"
#include "interop/foreign.hpp"
#include "store/saves.hpp"
#include "store/sealed.hpp"
#include "store/sealed_scope.hpp"

#include <algorithm>
#include <deque>

namespace dscheckpoint::interop {
namespace {

// The folder or file that the seal in this directory belongs to.
aio::Path sealed_by(const store::Place& seal) {
  const std::string name = to_utf8(seal.filename());
  const std::string file = name.substr(0, name.size() - format::seal_suffix.size());
  return file.empty() ? seal.parent_path() : seal.parent_path() / from_utf8(file);
}

// The sealed files of one checkpoint or seal.
struct CoverIndex {
  CoverIndex(aio::Context& context, store::Stored opened)
      : stored(std::make_shared<const store::Stored>(std::move(opened))),
        scope(std::make_unique<store::SealScope>(context, *stored)) {
    const Manifest& manifest = stored->manifest;
    for (const FileInfo& file : manifest.files) {
      if (file.sealed) by_path[file.path] = {stored, &file, {}};
    }
    for (std::size_t index = 0; index < manifest.shards.size(); ++index) {
      const std::optional<SealedPart>& part = manifest.shards[index].sealed;
      if (!part) continue;
      by_path.at(part->path).shards.push_back(index);
      path_by_own_name[part->name] = part->path;
    }
  }

  [[nodiscard]] const Cover* find(const std::string& relative) const {
    const auto own = path_by_own_name.find(relative);
    const auto found = by_path.find(own == path_by_own_name.end() ? relative : own->second);
    return found == by_path.end() || !scope->covers(found->first) ? nullptr : &found->second;
  }

  std::shared_ptr<const store::Stored> stored;
  std::unique_ptr<store::SealScope> scope;
  std::map<std::string, Cover> by_path;
  std::map<std::string, std::string> path_by_own_name; // ID-N.sealed, until it has its path
};

// A sealed file's shard holds only a header and a table, whose last bytes give the block count.
bool is_shard_of_sealed_file(aio::Context& context, const aio::Path& path) {
  const auto file = store::open_object(context, store::Place(path));
  const std::uint64_t size_bytes = file ? file->status().size_bytes : 0;
  if (size_bytes < 2 * limits::page_bytes) return false;
  std::string end(16, '\0');
  file->read(size_bytes - end.size(), std::as_writable_bytes(std::span(end)));
  const auto block_count = format::load<std::uint64_t>(bytes_of(end).data());
  return end.ends_with(format::shard_trailer_magic) &&
         block_count <= limits::max_blocks_per_shard &&
         size_bytes == format::shard_header_bytes + format::table_bytes(block_count);
}

// Whether a checkpoint with sealed files has been committed in `folder`. Its shards show that even
// if its manifest is lost, or is damaged past recognition.
bool has_committed_sealed_files(aio::Context& context, const aio::Path& folder,
                                const aio::FileStatus& status) {
  // Listing a larger folder for every load below it would cost more than the load.
  constexpr std::uint64_t largest_listed_bytes = 1 << 20;
  const auto manifest = status_if_visible(context, store::manifest_path(store::Place(folder)));
  if (!manifest && status.size_bytes > largest_listed_bytes) return false;
  try {
    for (const auto& [id, files] : store::list_saves(context, store::Place(folder))) {
      if (files.has_marker()) continue;
      const bool found = std::ranges::any_of(files.shards, [&](const std::string& name) {
        return format::shard_number(name) && is_shard_of_sealed_file(context, folder / name);
      });
      if (found) return true;
    }
  } catch (const aio::OsError& error) { // a folder above may be closed to this user
    if (error.cause() != aio::Cause::permission) throw;
  }
  return false;
}

// The manifests that could cover a file in a bucket.
std::vector<aio::Path> possible_manifests(const aio::Path& file) {
  store::Place place(file);
  if (place.is_local() || is_top(place)) return {};
  std::vector<aio::Path> paths{store::manifest_path(store::seal_path(place, false))};
  while (!is_top(place)) {
    place = place.parent_path();
    paths.push_back(store::manifest_path(place));
    paths.push_back(store::manifest_path(store::seal_path(place, true)));
  }
  return paths;
}

// What one operation has learnt about the folders above its files.
class CoverSearch {
public:
  explicit CoverSearch(aio::Context& context) : context_(context) {}

  static CoverSearch& of(aio::Context& context) {
    return context.kept<CoverSearch>("covers", context);
  }

  std::optional<Cover> find(const aio::Path& file) {
    look_ahead(context_, possible_manifests(file));
    const std::lock_guard lock(mutex_);
    for (const aio::Path& spelling : spellings(file)) {
      if (const Cover* cover = find_as_spelt(spelling)) return *cover;
    }
    return std::nullopt;
  }

  std::optional<hub::Record> find_record(const aio::Path& file) {
    const std::lock_guard lock(mutex_);
    for (const aio::Path& spelling : spellings(file)) {
      const auto [known, is_new] = has_records_.try_emplace(spelling.parent_path());
      if (is_new) known->second = hub::may_have_records(context_, known->first);
      const auto record = known->second ? hub::find_record(context_, spelling) : std::nullopt;
      if (record) return record->written_since ? std::nullopt : record;
    }
    return std::nullopt;
  }

  void check_present(const aio::Path& folder) {
    look_ahead(context_, possible_manifests(folder / format::manifest_name));
    const std::lock_guard lock(mutex_);
    for (const aio::Path& spelling : cached_spellings(folder)) {
      std::string prefix;
      for (aio::Path above = spelling;; above = above.parent_path()) {
        for (const CoverIndex& index : indexes_in(above)) check_present(index, above, prefix);
        if (is_top(above)) break;
        prefix = text("{}/{}", to_utf8(above.filename()), prefix);
      }
    }
  }

private:
  const std::vector<aio::Path>& cached_spellings(const aio::Path& path) {
    if (const auto known = spellings_.find(path); known != spellings_.end()) return known->second;
    return spellings_[path] = spellings_of(context_, path);
  }

  // Most files are no links, and share the spellings of their folder.
  std::vector<aio::Path> spellings(const aio::Path& file) {
    if (!is_local(file)) return {store::Place(file)};
    const auto status = find_source(context_, file, aio::Links::keep);
    if (status && status->type == aio::FileType::link) return cached_spellings(file);
    std::vector<aio::Path> paths = cached_spellings(aio::parent_directory(file));
    for (aio::Path& path : paths) path /= file.filename();
    return paths;
  }

  const Cover* find_as_spelt(const aio::Path& file) {
    std::string relative = to_utf8(file.filename());
    constexpr std::size_t longest_name = 255;
    if (relative.size() + format::seal_suffix.size() <= longest_name) {
      if (std::optional<CoverIndex> own = open_seal(store::seal_path(store::Place(file), false))) {
        const CoverIndex& index = seals_of_files_.emplace_back(std::move(*own));
        if (!index.by_path.empty()) return &index.by_path.begin()->second;
      }
    }
    for (aio::Path folder = file; !is_top(folder);) {
      folder = folder.parent_path();
      for (const CoverIndex& index : indexes_in(folder)) {
        if (const Cover* cover = index.find(relative)) return cover;
      }
      relative = text("{}/{}", to_utf8(folder.filename()), relative);
    }
    return nullptr;
  }

  // The checkpoint in `folder`, if it has sealed files, and then the folder's seal.
  const std::vector<CoverIndex>& indexes_in(const aio::Path& folder) {
    if (const auto known = indexes_.find(folder); known != indexes_.end()) return known->second;
    std::vector<CoverIndex> found;
    const auto status = is_local(folder) ? status_if_visible(context_, folder)
                                         : aio::FileStatus{aio::FileType::directory};
    if (status && status->type == aio::FileType::directory) {
      if (!to_utf8(folder.filename()).ends_with(format::seal_suffix) && may_hold_cover(folder) &&
          (says_it_has_sealed_files(context_, folder) ||
           has_committed_sealed_files(context_, folder, *status))) {
        found.push_back(open_cover(store::Place(folder), "checkpoint", folder));
      }
      if (std::optional<CoverIndex> seal =
              open_seal(store::seal_path(store::Place(folder), true))) {
        found.push_back(std::move(*seal));
      }
    }
    return indexes_[folder] = std::move(found);
  }

  // In a bucket only a manifest shows a cover, as a listing there has no bound that is known
  // before.
  bool may_hold_cover(const aio::Path& folder) {
    return is_local(folder) ||
           status_if_visible(context_, store::manifest_path(store::Place(folder)));
  }

  // None if there is no seal, or only the start of a first one that has not been committed.
  std::optional<CoverIndex> open_seal(const store::Place& seal) {
    if (seal.is_local() ? !status_if_visible(context_, seal) : !may_hold_cover(seal)) {
      return std::nullopt;
    }
    const auto has_marker = [](const auto& save) { return save.second.has_marker(); };
    if (!find_source(context_, store::manifest_path(seal))) {
      const auto saves = store::list_saves(context_, seal);
      if (!saves.empty() && std::ranges::all_of(saves, has_marker)) return std::nullopt;
    }
    return open_cover(seal, "seal", sealed_by(seal));
  }

  CoverIndex open_cover(const store::Place& directory, std::string_view what,
                        const aio::Path& owner) {
    return amending([&] { return CoverIndex(context_, store::open_stored(context_, directory)); },
                    [&](Fault& fault) {
                      if (fault.kind == ErrorKind::interrupted) return;
                      fault.cause = text("the {} that covers the files of {} cannot be read: {}",
                                         what, to_utf8(owner), fault.cause);
                      if (fault.kind == ErrorKind::io || fault.kind == ErrorKind::usage) return;
                      fault.advice = text("Run `dscheckpoint repair` on {}. To take the files "
                                          "unchecked, copy them elsewhere without the {}",
                                          to_utf8(owner), what);
                    });
  }

  void check_present(const CoverIndex& index, const aio::Path& folder, const std::string& prefix) {
    for (auto entry = index.by_path.lower_bound(prefix);
         entry != index.by_path.end() && entry->first.starts_with(prefix); ++entry) {
      const aio::Path path = aio::path_below(folder, entry->first);
      if (has_foreign_name(to_utf8(path.filename())) && !find_source(context_, path) &&
          index.scope->covers(entry->first)) {
        entry->second.fail_missing(context_, path);
      }
    }
  }

  aio::Context& context_;
  std::mutex mutex_; // for the rest
  std::map<aio::Path, std::vector<aio::Path>> spellings_;
  std::map<aio::Path, std::vector<CoverIndex>> indexes_;
  std::map<aio::Path, bool> has_records_;
  std::deque<CoverIndex> seals_of_files_;
};

} // namespace

aio::Path Cover::owner() const {
  return format::is_in_place(stored->manifest) ? sealed_by(stored->directory) : stored->directory;
}

std::vector<Extent> Cover::extents(std::uint64_t offset, std::uint64_t size_bytes) const {
  std::vector<Extent> found;
  for (const std::size_t shard : shards) {
    const SealedPart& part = stored->manifest.shards[shard].sealed.value();
    const std::uint64_t from = std::max(offset, part.offset);
    const std::uint64_t to = std::min(offset + size_bytes, part.offset + part.size_bytes);
    if (from < to) found.push_back({shard, from - part.offset, to - from});
  }
  return found;
}

void Cover::advise(Fault& fault) const {
  if (fault.kind != ErrorKind::damaged) return;
  fault.advice = text("Run `dscheckpoint repair` on {}, or use another copy", to_utf8(owner()));
  if (format::is_in_place(stored->manifest)) {
    fault.advice += ". If you changed the file on purpose, run `dscheckpoint seal --force` there";
  }
}

void Cover::fail(aio::Context& context, Fault fault) const {
  checkpoint::check_not_replaced(context, *stored);
  advise(fault);
  throw Error(std::move(fault));
}

void Cover::fail_missing(aio::Context& context, const aio::Path& path) const {
  fail(context, checkpoint::damage_in(path, "the sealed file is missing"));
}

bool says_it_has_sealed_files(aio::Context& context, const aio::Path& folder) {
  try {
    const auto start =
        store::read_manifest_start(context, store::Place(folder), format::requires_bytes);
    return start && start->starts_with(format::manifest_opening) &&
           format::requires_sealed_files(*start);
  } catch (const aio::OsError& error) { // it may be any program's manifest.json
    if (error.cause() != aio::Cause::permission) throw;
    return false;
  }
}

void look_ahead_for_cover(aio::Context& context, const aio::Path& file) {
  std::vector<aio::Path> paths = possible_manifests(file);
  paths.push_back(file);
  look_ahead(context, std::move(paths));
}

std::optional<Cover> find_cover(aio::Context& context, const aio::Path& file) {
  return CoverSearch::of(context).find(file);
}

std::optional<hub::Record> find_recorded_hash(aio::Context& context, const aio::Path& file) {
  return CoverSearch::of(context).find_record(file);
}

void check_covered_files_present(aio::Context& context, const aio::Path& folder) {
  CoverSearch::of(context).check_present(folder);
}

} // namespace dscheckpoint::interop
