#include "audit/walk.hpp"

#include "aio/paths.hpp"
#include "audit/seal.hpp"
#include "base/text.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/sealed.hpp"
#include "interop/gguf/gguf.hpp"
#include "interop/hub/record.hpp"
#include "interop/import/source_tree.hpp"
#include "store/file/ownership.hpp"
#include "store/file/publishing.hpp"
#include "store/sealed.hpp"

#include <algorithm>
#include <cerrno>
#include <set>

namespace dscheckpoint::auditing {
namespace {

using interop::ForeignKind;

// What a load is writing, or was when it was killed. It is nobody's checkpoint.
constexpr std::string_view hidden_output_prefix = ".dscheckpoint-";

class Walk {
public:
  Walk(aio::Context& context, WalkOptions options, const std::function<bool(const Find&)>& take)
      : context_(context), options_(options), recursive_(options.recursive), take_(take) {}

  void run(const aio::Path& given) {
    aio::Path& root = root_ = given;
    std::optional<ForeignKind> kind;
    bool is_checkpoint = false;
    bool is_file = false;
    const bool readable = trying(root, [&] {
      root = store::locate(context_, given);
      if (!store::is_file_path(root)) {
        is_checkpoint = !recursive_;
        return;
      }
      const std::optional<aio::Path> sealed =
          options_.with_seals ? find_covering_seal(context_, root) : std::nullopt;
      const auto status = aio::status_if_present(context_, root);
      is_file = !status || status->type != aio::FileType::directory;
      if (sealed) add_seal(root, *sealed);
      if (is_file && sealed) {
        if (options_.with_sealed_files && status) kind = file_kind(root);
      } else if (is_file) {
        kind = named_file_kind(context_, root);
      } else {
        // If the manifest cannot be read, the search goes by the other files.
        faults_of([&] { is_checkpoint = !recursive_ && starts_like_manifest(context_, root); });
      }
    });
    if (readable && (kind || is_checkpoint)) found({root, kind});
    if (readable && !is_file && !is_checkpoint) search(root);
    if (any_found_) return;
    const char* advice = recursive_ ? "Check the path" : "Check the path, or search recursively";
    found({.path = root,
           .fault = Fault{.kind = ErrorKind::incomplete,
                          .cause = text("there is no checkpoint {}in {}this folder",
                                        any_unchecked_ ? "that can be checked " : "",
                                        recursive_ ? "or below " : ""),
                          .path = to_utf8(root),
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

  // Other programs' files cannot be read there, so they are reported as not checked.
  void search_bucket(const aio::Path& url) {
    std::vector<std::string> names;
    std::vector<std::string> places;
    bool is_checkpoint = false;
    trying(url, [&] {
      const std::unique_ptr<store::Store> place = store::open(context_, url);
      names = place->list();
      if (names.empty() && url == root_) place->check_present();
      places = place->list_places();
      is_checkpoint = !place->saves().empty() || starts_like_manifest(context_, url);
    });
    if (is_checkpoint) found({url});
    for (const std::string& name : names) {
      context_.report({"verify", 0, 0});
      const aio::Path child = url / from_utf8(name);
      if (format::parse_own_name(name)) continue;
      if (std::ranges::binary_search(places, name)) {
        search_bucket(child);
      } else if (!is_checkpoint && interop::has_foreign_name(name)) {
        found({.path = child,
               .fault = Fault{.cause = "another program's file cannot be checked in a bucket",
                              .path = to_utf8(child),
                              .advice = "Download it, and verify the copy"}});
      }
    }
  }

  void search(const aio::Path& folder) {
    if (!store::is_file_path(folder)) return search_bucket(folder);
    std::vector<std::string> names;
    bool is_checkpoint = false;
    bool has_records = false;
    std::optional<ForeignKind> kind;
    trying(folder, [&] {
      names = aio::list_directory(context_, folder);
      is_checkpoint = holds_checkpoint(context_, folder, names);
      if (!is_checkpoint) kind = interop::recognise_folder(context_, folder, names);
      has_records = interop::hub::may_have_records(context_, folder);
    });
    if (is_checkpoint) found({folder});
    if (is_checkpoint && !recursive_) return;
    if (is_checkpoint) claim_sealed_files(folder);
    add_seals_in(folder, names);
    // A folder was checked as a whole before it was sealed.
    const auto is_sealed = [&](const std::string& name) {
      return members_.contains((folder / from_utf8(name)).lexically_normal());
    };
    if (kind && (!is_under_seal(folder) || std::ranges::none_of(names, is_sealed)))
      found({folder, kind});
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
      } else if (!format::parse_own_name(name) && !name.starts_with(hidden_output_prefix) &&
                 !name.ends_with(format::seal_suffix) && !(kind && covers_entry(*kind, name))) {
        visit(child, name, has_records);
      }
    }
  }

  [[nodiscard]] bool is_under_seal(const aio::Path& folder) const {
    return std::ranges::any_of(sealed_folders_, [&](const aio::Path& sealed) {
      return std::mismatch(sealed.begin(), sealed.end(), folder.begin(), folder.end()).first ==
             sealed.end();
    });
  }

  void add_seals_in(const aio::Path& folder, const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      if (!options_.with_seals || !name.ends_with(format::seal_suffix)) continue;
      const std::string file = name.substr(0, name.size() - format::seal_suffix.size());
      const aio::Path path = file.empty() ? folder : folder / from_utf8(file);
      if (path != root_ && !interop::is_companion_name(name)) add_seal(path, path);
    }
  }

  void add_seal(const aio::Path& path, const aio::Path& sealed) {
    found({.path = path, .sealed = sealed});
    if (options_.with_sealed_files) return;
    faults_of([&] {
      const Seal seal(context_, sealed);
      for (const aio::Path& file : seal.files_at(path)) members_.insert(file.lexically_normal());
      if (seal.is_of_folder()) sealed_folders_.push_back(path);
    });
  }

  void claim_blob(const aio::Path& link) {
    faults_of([&] {
      if (const auto blob = interop::hub::blob_behind(context_, link)) members_.insert(*blob);
    });
  }

  void claim_sealed_files(const aio::Path& folder) {
    faults_of([&] {
      const std::optional<store::Stored> stored = store::open_if_sealing(context_, folder);
      if (!stored) return;
      for (const SealedPart& file : format::sealed_files(stored->manifest)) {
        members_.insert(store::sealed_path(folder, file).lexically_normal());
      }
    });
  }

  // The files of a sharded set are checked with its index, or by themselves if that is unreadable.
  void claim_members(const aio::Path& folder, const std::string& name) {
    if (!name.ends_with(".json") || !interop::has_foreign_name(name)) return;
    const aio::Path index = folder / from_utf8(name);
    faults_of([&] {
      if (file_kind(index) != ForeignKind::sharded_set) return;
      for (const aio::Path& member : interop::set_members(context_, index)) {
        if (member.extension() != ".json") members_.insert(member.lexically_normal());
      }
    });
  }

  void visit(const aio::Path& path, const std::string& name, bool has_records) {
    bool is_folder = false;
    Find find{path};
    const std::vector<Fault> faults = faults_of([&] {
      const auto status = aio::status_if_present(context_, path, aio::Links::keep);
      is_folder = status && status->type == aio::FileType::directory;
      if (status && !is_folder) identify(find, name, has_records);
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
    if (is_folder && (recursive_ || format::parse_step_name(name))) search(path);
  }

  void identify(Find& find, const std::string& name, bool has_records) {
    const aio::Path& path = find.path;
    const auto status = aio::status_if_present(context_, path);
    if (!status && has_records && interop::hub::blob_behind(context_, path)) {
      throw Error(Fault{.kind = ErrorKind::damaged,
                        .cause = "its blob is missing from the cache",
                        .path = to_utf8(path),
                        .advice = "Download it again"});
    }
    if (!status && !interop::has_foreign_name(name)) return;
    if (aio::path_status(context_, path).type != aio::FileType::regular) return;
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
    if (aio::path_status(context_, path).type != aio::FileType::regular) return std::nullopt;
    return interop::recognise_foreign(context_, path);
  }

  aio::Context& context_;
  aio::Path root_;
  WalkOptions options_;
  bool recursive_;
  const std::function<bool(const Find&)>& take_;
  bool any_found_ = false;
  bool any_unchecked_ = false;
  std::vector<aio::Path> sealed_folders_;
  std::set<aio::Path> members_; // of the sets and checkpoints found, and not yet passed
};

} // namespace

void walk(aio::Context& context, const aio::Path& root, WalkOptions options,
          const std::function<bool(const Find&)>& take) {
  Walk(context, options, take).run(root);
}

bool starts_like_manifest(aio::Context& context, const aio::Path& folder) {
  return store::read_seal(context, folder).value_or("").starts_with(format::manifest_opening);
}

bool holds_checkpoint(aio::Context& context, const aio::Path& folder,
                      const std::vector<std::string>& names) {
  // Ranks that resume meet in the folder of their run, which is no checkpoint.
  const auto has_files = [](const auto& save) {
    const store::SaveFiles& files = save.second;
    return files.has_marker() || !files.shards.empty();
  };
  if (std::ranges::any_of(
          names, [](const auto& name) { return format::parse_own_name(name).has_value(); })) {
    // Damage can leave shards unrecognisable, and they must not then be passed over.
    const bool has_shard = std::ranges::any_of(
        names, [](const auto& name) { return format::shard_number(name).has_value(); });
    if (has_shard || std::ranges::any_of(store::list_own_saves(context, folder), has_files))
      return true;
  }
  return std::ranges::find(names, format::manifest_name) != names.end() &&
         starts_like_manifest(context, folder);
}

ForeignKind named_file_kind(aio::Context& context, const aio::Path& path) {
  if (aio::path_status(context, path).type == aio::FileType::regular) {
    if (const auto kind = interop::recognise_foreign(context, path)) return *kind;
    if (interop::hub::find_record(context, path)) return ForeignKind::hub_file;
  }
  throw Error(Fault{
      .kind = ErrorKind::usage,
      .cause = "it is not a directory, nor a torch, NumPy, GGUF or safetensors file or their index",
      .operation = "open",
      .path = to_utf8(path),
      .advice = "Name such a file, or the directory that holds manifest.json"});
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
