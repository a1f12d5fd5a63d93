#include "audit/walk.hpp"

#include "audit/seal.hpp"
#include "base/text.hpp"
#include "checkpoint/run/naming.hpp"
#include "format/names.hpp"
#include "format/sealed.hpp"
#include "interop/gguf/gguf.hpp"
#include "interop/hub/record.hpp"
#include "interop/import/source_tree.hpp"
#include "interop/placeholder.hpp"
#include "interop/sources.hpp"
#include "store/file/publishing.hpp"
#include "store/sealed.hpp"

#include <algorithm>
#include <cerrno>
#include <set>

namespace dscheckpoint::auditing {
namespace {

using interop::ForeignKind;
using interop::starts_like_manifest;
using EntryNames = std::vector<std::string>;

// What a load is writing, or was when it was killed. It is nobody's checkpoint.
constexpr std::string_view hidden_output_prefix = ".dscheckpoint-";

// The folders that the search is inside.
struct Surroundings {
  bool checkpoint = false; // one of ours
  bool own_format = false; // a checkpoint in any format, or a sealed folder
  bool orbax = false;      // its check has covered all but other programs' files
};

bool is_own_entry(const std::string& name) {
  return format::parse_own_name(name) || name.starts_with(hidden_output_prefix) ||
         name.ends_with(format::seal_suffix);
}

// Whether it is named like the index of a sharded set, or like a part of a split GGUF file.
bool may_have_parts(const aio::Path& file) {
  return (file.extension() == ".json" && interop::has_foreign_name(to_utf8(file.filename()))) ||
         interop::gguf::parts_of(file).size() > 1;
}

class Walk {
public:
  Walk(aio::Context& context, WalkOptions options, const std::function<bool(const Find&)>& take)
      : context_(context), options_(options), recursive_(options.recursive), take_(take) {}

  void run(const aio::Path& given) {
    root_ = store::Place(given);
    bool is_folder = false;
    std::vector<Find> finds;
    const bool readable = trying(root_, [&] {
      root_ = store::locate(context_, given);
      // A checkpoint in a bucket can be read without the right to list its keys.
      if (!root_.is_local() && !recursive_ &&
          interop::status_if_visible(context_, store::manifest_path(root_)) &&
          starts_like_manifest(context_, root_)) {
        return finds.push_back({root_});
      }
      const std::optional<aio::Path> sealed =
          options_.with_seals ? find_covering_seal(context_, root_) : std::nullopt;
      const auto status = interop::find_source(context_, root_);
      is_folder = status && status->type == aio::FileType::directory;
      if (sealed) finds.push_back({.path = root_, .sealed = sealed});
      if (!is_folder) identify_named_file(finds, status.has_value());
    });
    for (const Find& find : finds) find.sealed ? add_seal(root_, *find.sealed) : found(find);
    if (readable && is_folder) search(root_, {.own_format = !finds.empty()});
    if (any_found_) {
      for (const aio::Path& folder : postponed_) search(folder, {});
    }
    if (any_found_) return;
    const char* advice = recursive_ ? "Check the path" : "Check the path, or search recursively";
    found({.path = root_,
           .fault = Fault{.kind = ErrorKind::incomplete,
                          .cause = text("there is no checkpoint {}in {}this folder",
                                        any_unchecked_ ? "that can be checked " : "",
                                        recursive_ ? "or below " : ""),
                          .path = to_utf8(root_),
                          .advice = advice}});
  }

private:
  void found(Find find) {
    find.named = find.path == root_;
    bool& any = find.unchecked.empty() ? any_found_ : any_unchecked_;
    any = take_(find) || any;
  }

  bool trying(const aio::Path& path, const std::function<void()>& work) {
    const std::vector<Fault> faults = faults_of(work);
    if (!faults.empty()) found({.path = path, .fault = faults.front()});
    return faults.empty();
  }

  // Adds what there is to check about the root, which is no folder. `finds` may have its seal.
  void identify_named_file(std::vector<Find>& finds, bool exists) {
    const auto kind = exists && may_have_parts(root_) ? file_kind(root_) : std::nullopt;
    if (kind == ForeignKind::sharded_set || kind == ForeignKind::gguf) {
      finds = {{root_, kind}}; // it stands for all of its files, each of which may have a cover
      return;
    }
    if (finds.empty() && options_.with_seals) {
      std::optional<interop::Cover> cover = interop::find_cover(context_, root_);
      const aio::Path folder = cover ? cover->owner() : aio::parent_directory(root_);
      if (exists && interop::is_placeholder(context_, root_) &&
          starts_like_manifest(context_, store::Place(folder))) {
        return finds.push_back({folder}); // which holds the file's contents
      }
      if (cover) finds.push_back({.path = root_, .cover = std::move(cover)});
    }
    if (finds.empty()) return finds.push_back({root_, interop::named_file_kind(context_, root_)});
    const auto own = options_.with_sealed_files && exists ? file_kind(root_) : std::nullopt;
    if (own) finds.push_back({root_, own});
  }

  // Lists a folder, and hands over the find of the checkpoint of ours that it holds, if any.
  EntryNames enter(const aio::Path& folder, bool& is_checkpoint) {
    EntryNames names;
    const std::vector<Fault> faults = faults_of([&] {
      try {
        names = interop::list_source(context_, folder);
      } catch (const aio::OsError& error) {
        // A checkpoint can be read without the right to list its folder.
        if (error.cause() != aio::Cause::permission || recursive_ || folder != root_ ||
            !starts_like_manifest(context_, store::Place(folder))) {
          throw;
        }
        is_checkpoint = true;
      }
      is_checkpoint = is_checkpoint || store::holds_checkpoint(context_, folder, names);
    });
    if (!faults.empty()) found({.path = folder, .fault = faults.front()});
    if (is_checkpoint) found({folder});
    return names;
  }

  void search(const aio::Path& folder, Surroundings around) {
    bool is_checkpoint = false;
    EntryNames names = enter(folder, is_checkpoint);
    if (is_checkpoint) std::erase(names, format::manifest_name);
    const bool has_seal = std::ranges::binary_search(names, format::seal_suffix);
    if (has_seal && options_.with_seals && folder != root_) add_seal(folder, folder);
    around.checkpoint = around.checkpoint || is_checkpoint;
    around.own_format = around.own_format || is_checkpoint || has_seal;
    if (std::ranges::all_of(names, is_own_entry)) return add_seals_of_files(folder, names);
    if (is_checkpoint) claim_sealed_files(folder);

    bool has_records = false;
    std::optional<ForeignKind> kind;
    trying(folder, [&] {
      if (!is_checkpoint) kind = interop::recognise_folder(context_, folder, names);
      has_records = interop::hub::may_have_records(context_, folder);
    });
    const bool was_in_orbax = around.orbax;
    around.orbax = around.orbax || kind == ForeignKind::orbax;
    if (kind == ForeignKind::orbax && was_in_orbax) kind.reset();
    if (kind && is_covered_whole(folder, names, around)) kind.reset();
    if (kind) found({folder, kind});
    around.own_format = around.own_format || kind;
    add_seals_of_files(folder, names);
    add_covered_files(folder, names, around);
    for (const std::string& name : names) claim_members(folder, name);

    // A cache's blobs are checked under the names that its snapshots give them.
    const auto blobs = std::ranges::find(names, "blobs");
    if (blobs != names.end() && std::ranges::binary_search(names, "snapshots"))
      std::rotate(blobs, blobs + 1, names.end());
    for (const std::string& name : names) {
      context_.report({"verify", 0, 0});
      const aio::Path child = folder / from_utf8(name);
      if (members_.erase(child.lexically_normal()) > 0) {
        if (has_records) claim_blob(child);
      } else if (!is_own_entry(name) && !(kind && covers_entry(*kind, name))) {
        visit(child, name, has_records, around);
      }
    }
  }

  // A folder was checked as a whole before it was sealed, and one inside a checkpoint may hold only
  // placeholders.
  [[nodiscard]] bool is_covered_whole(const aio::Path& folder, const EntryNames& names,
                                      Surroundings around) const {
    return (around.checkpoint || is_under_seal(folder)) &&
           std::ranges::any_of(names, [&](const std::string& name) {
             return members_.contains((folder / from_utf8(name)).lexically_normal());
           });
  }

  // Finds the files whose cover the search has not passed: it lies above the root, or behind a
  // link.
  void add_covered_files(const aio::Path& folder, const EntryNames& names, Surroundings around) {
    if (!options_.with_seals) return;
    // A cover that the search has passed reports its own damage, and checks its own files.
    bool links_only = around.checkpoint || is_under_seal(folder);
    if (!links_only && folder == root_) {
      links_only = !trying(folder, [&] { interop::check_covered_files_present(context_, folder); });
    }
    for (const std::string& name : names) {
      const aio::Path path = folder / from_utf8(name);
      if (is_own_entry(name) || members_.contains(path.lexically_normal()) ||
          std::ranges::binary_search(names, name + std::string(format::seal_suffix))) {
        continue;
      }
      context_.poll();
      std::optional<aio::FileType> type; // if this fails, visit() reports it
      faults_of([&] { type = interop::entry_type(context_, path); });
      const bool is_link = type == aio::FileType::link;
      if (!is_link && (links_only || type != aio::FileType::regular)) continue;
      Find find{path};
      const std::vector<Fault> faults =
          faults_of([&] { find.cover = interop::find_cover(context_, path); });
      if (!faults.empty() &&
          (!is_link || interop::has_foreign_name(name) || faults.front().kind != ErrorKind::io)) {
        find.fault = faults.front();
        links_only = links_only || !is_link; // the other files would have the same fault
      }
      if (!find.cover && !find.fault) continue;
      found(find);
      if (find.fault || !options_.with_sealed_files) members_.insert(path.lexically_normal());
    }
  }

  [[nodiscard]] bool is_under_seal(const aio::Path& folder) const {
    return std::ranges::any_of(sealed_paths_,
                               [&](const aio::Path& sealed) { return lies_in(folder, sealed); });
  }

  void add_seals_of_files(const aio::Path& folder, const EntryNames& names) {
    if (!options_.with_seals) return;
    for (const std::string& name : names) {
      if (!name.ends_with(format::seal_suffix)) continue;
      const std::string file = name.substr(0, name.size() - format::seal_suffix.size());
      if (file.empty() || interop::is_companion_name(name)) continue;
      add_seal(folder / from_utf8(file), folder / from_utf8(file));
    }
  }

  void add_seal(const aio::Path& path, const aio::Path& sealed) {
    found({.path = path, .sealed = sealed});
    sealed_paths_.push_back(path);
    if (options_.with_sealed_files) return;
    faults_of([&] {
      for (const aio::Path& file : Seal(context_, store::Place(sealed)).files_at(path)) {
        members_.insert(file.lexically_normal());
      }
    });
  }

  void claim_blob(const aio::Path& link) {
    faults_of([&] {
      if (const auto blob = interop::hub::blob_behind(context_, link)) members_.insert(*blob);
    });
  }

  void claim_sealed_files(const aio::Path& folder) {
    faults_of([&] {
      const std::optional<store::Stored> stored =
          store::open_if_sealing(context_, store::Place(folder));
      if (!stored) return;
      for (const SealedPart& file : format::sealed_files(stored->manifest)) {
        members_.insert(store::sealed_path(stored->directory, file).path().lexically_normal());
      }
    });
  }

  // The files of a sharded set are checked with its index, or by themselves if that is unreadable.
  void claim_members(const aio::Path& folder, const std::string& name) {
    if (!name.ends_with(".json") || !interop::has_foreign_name(name)) return;
    const aio::Path index = folder / from_utf8(name);
    if (members_.contains(index.lexically_normal())) return; // its cover does not check the set
    faults_of([&] {
      if (file_kind(index) != ForeignKind::sharded_set) return;
      for (const aio::Path& member : interop::set_members(context_, index)) {
        if (member.extension() != ".json") members_.insert(member.lexically_normal());
      }
    });
  }

  void visit(const aio::Path& path, const std::string& name, bool has_records,
             Surroundings around) {
    bool is_folder = false;
    Find find{path};
    const std::vector<Fault> faults = faults_of([&] {
      const auto type = interop::entry_type(context_, path);
      is_folder = type == aio::FileType::directory;
      // In a bucket each look at a file's content is a request, and most files there are data.
      const bool goes_by_name = around.orbax || (!interop::is_local(path) && !around.own_format);
      if (!type || is_folder || (goes_by_name && !interop::has_foreign_name(name))) return;
      identify(find, name, has_records, around);
    });
    // Most files are nobody's checkpoint, so one that cannot be opened is not a failure.
    if (!faults.empty() && (options_.needs_every_file || interop::has_foreign_name(name) ||
                            has_records || faults.front().os_code == EIO)) {
      find.fault = faults.front();
    } else if (!faults.empty()) {
      find.unchecked = "it cannot be read: " + faults.front().cause;
    }
    if (find.kind || find.fault || !find.unchecked.empty()) found(find);
    if (has_records && !is_folder) claim_blob(path);
    if (find.kind == ForeignKind::gguf) {
      for (const aio::Path& part : interop::gguf::parts_of(path)) {
        if (part != path) members_.insert(part.lexically_normal());
      }
    }
    if (!is_folder) return;
    const bool may_wait =
        !recursive_ && !any_found_ &&
        std::ranges::none_of(checkpoint::namings,
                             [&](const auto& each) { return each.parse(name).has_value(); }) &&
        path.parent_path() / "" == root_ / "";
    may_wait ? postponed_.push_back(path) : search(path, around);
  }

  void identify(Find& find, const std::string& name, bool has_records, Surroundings around) {
    const aio::Path& path = find.path;
    const auto status = interop::find_source(context_, path);
    if (!status && has_records && interop::hub::blob_behind(context_, path)) {
      throw Error(Fault{.kind = ErrorKind::damaged,
                        .cause = "its blob is missing from the cache",
                        .path = to_utf8(path),
                        .advice = "Download it again"});
    }
    if (!status && !interop::has_foreign_name(name)) return;
    const aio::FileType type = interop::source_status(context_, path).type;
    if (type == aio::FileType::directory && around.own_format) {
      find.unchecked = "it is a link to a folder; verify that by itself";
    }
    if (type != aio::FileType::regular ||
        (around.checkpoint && interop::is_placeholder(context_, path)))
      return;
    const interop::Region file = interop::open_region(context_, path);
    find.kind = interop::recognise_foreign(file, name);
    if (find.kind && name.ends_with(".incomplete")) {
      find.unchecked_format = to_string(*std::exchange(find.kind, std::nullopt));
      find.unchecked = "its download has not finished";
    } else if (!find.kind && has_records && interop::hub::find_record(context_, path)) {
      find.kind = ForeignKind::hub_file;
    } else if (!find.kind) {
      find.unchecked_format = interop::recognise_unchecked(file, name);
      if (!find.unchecked_format.empty()) find.unchecked = "this format has no check";
    }
  }

  std::optional<ForeignKind> file_kind(const aio::Path& path) {
    if (interop::source_status(context_, path).type != aio::FileType::regular) return std::nullopt;
    return interop::recognise_foreign(context_, path);
  }

  aio::Context& context_;
  store::Place root_;
  WalkOptions options_;
  bool recursive_;
  const std::function<bool(const Find&)>& take_;
  bool any_found_ = false;
  bool any_unchecked_ = false;
  std::vector<aio::Path> sealed_paths_;
  std::vector<aio::Path> postponed_; // subfolders of the root, to search if that holds anything
  std::set<aio::Path> members_;      // of the sets and checkpoints found, and not yet passed
};

} // namespace

void walk(aio::Context& context, const aio::Path& root, WalkOptions options,
          const std::function<bool(const Find&)>& take) {
  Walk(context, options, take).run(root);
}

bool lies_in(const aio::Path& path, const aio::Path& folder) {
  const aio::Path inner = path / "";
  const aio::Path outer = folder / "";
  return inner.native().starts_with(outer.native());
}

std::vector<Fault> faults_of(const std::function<void()>& work) {
  try {
    work();
    return {};
  } catch (const Error& error) {
    if (std::ranges::find(error.faults(), ErrorKind::interrupted, &Fault::kind) !=
        error.faults().end()) {
      throw;
    }
    return error.faults();
  }
}

} // namespace dscheckpoint::auditing
