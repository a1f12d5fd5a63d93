#include "audit/walk.hpp"

#include "aio/paths.hpp"
#include "base/text.hpp"
#include "format/manifest.hpp"
#include "format/names.hpp"
#include "format/sealed.hpp"
#include "store/file/ownership.hpp"
#include "store/file/publishing.hpp"
#include "store/sealed.hpp"

#include <algorithm>
#include <set>

namespace dscheckpoint::auditing {
namespace {

using interop::ForeignKind;

// What a load is writing, or was when it was killed. It is nobody's checkpoint.
constexpr std::string_view hidden_output_prefix = ".dscheckpoint-";

class Walk {
public:
  Walk(aio::Context& context, bool recursive, const std::function<bool(const Find&)>& take)
      : context_(context), recursive_(recursive), take_(take) {}

  void run(const aio::Path& given) {
    aio::Path& root = root_ = given;
    std::optional<ForeignKind> kind;
    bool is_checkpoint = false;
    const bool readable = trying(root, [&] {
      root = store::locate(context_, given);
      if (!store::is_file_path(root)) {
        is_checkpoint = !recursive_;
      } else if (aio::path_status(context_, root).type != aio::FileType::directory) {
        kind = named_file_kind(context_, root);
      } else {
        // If the manifest cannot be read, the search goes by the other files.
        faults_of([&] { is_checkpoint = !recursive_ && starts_like_manifest(context_, root); });
      }
    });
    if (readable) kind || is_checkpoint ? found({root, kind}) : search(root);
    if (any_found_) return;
    const char* advice = recursive_ ? "Check the path" : "Check the path, or search recursively";
    found({.path = root,
           .fault = Fault{.kind = ErrorKind::incomplete,
                          .cause = text("there is no checkpoint in {}this folder",
                                        recursive_ ? "or below " : ""),
                          .path = to_utf8(root),
                          .advice = advice}});
  }

private:
  void found(Find find) {
    find.named = find.path == root_;
    any_found_ = take_(find) || any_found_;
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
    trying(folder, [&] {
      names = aio::list_directory(context_, folder);
      is_checkpoint = holds_checkpoint(context_, folder, names);
    });
    if (is_checkpoint) found({folder});
    if (is_checkpoint && !recursive_) return;
    if (is_checkpoint) claim_sealed_files(folder);
    for (const std::string& name : names) claim_members(folder, name);
    for (const std::string& name : names) {
      context_.report({"verify", 0, 0});
      if (format::parse_own_name(name) || name.starts_with(hidden_output_prefix)) continue;
      const aio::Path child = folder / from_utf8(name);
      if (members_.erase(child.lexically_normal()) == 0) visit(child, name);
    }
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

  void visit(const aio::Path& path, const std::string& name) {
    bool is_folder = false;
    std::optional<ForeignKind> kind;
    const bool promising = interop::has_foreign_name(name);
    if (!promising && !recursive_) return;
    trying(path, [&] {
      const auto status = aio::status_if_present(context_, path, aio::Links::keep);
      is_folder = status && status->type == aio::FileType::directory;
      if (status && !is_folder && promising) kind = file_kind(path);
    });
    if (kind) found({path, kind});
    if (is_folder && recursive_) search(path);
  }

  std::optional<ForeignKind> file_kind(const aio::Path& path) {
    if (aio::path_status(context_, path).type != aio::FileType::regular) return std::nullopt;
    return interop::recognise_foreign(context_, path);
  }

  aio::Context& context_;
  aio::Path root_;
  bool recursive_;
  const std::function<bool(const Find&)>& take_;
  bool any_found_ = false;
  std::set<aio::Path> members_; // of the sets and checkpoints found, and not yet passed
};

} // namespace

void walk(aio::Context& context, const aio::Path& root, bool recursive,
          const std::function<bool(const Find&)>& take) {
  Walk(context, recursive, take).run(root);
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
  }
  throw Error(
      Fault{.kind = ErrorKind::usage,
            .cause = "it is not a directory, nor a torch, NumPy or safetensors file or their index",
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
