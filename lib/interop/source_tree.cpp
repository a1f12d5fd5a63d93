#include "interop/source_tree.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"

#include <algorithm>
#include <set>

namespace dscheckpoint::interop {
namespace {

std::string joined(std::string_view folder, std::string_view name) {
  return folder.empty() ? std::string(name) : text("{}/{}", folder, name);
}

// Each source's base name, with as many of its parents as it takes to tell them all apart.
std::vector<std::string> distinct_names(const std::vector<aio::Path>& sources) {
  std::vector<aio::Path> parents;
  std::set<aio::Path> seen;
  for (const aio::Path& source : sources) {
    parents.push_back(aio::tidy_path(aio::absolute_path(source).lexically_normal()));
    if (!seen.insert(parents.back()).second) refuse("{} is named twice", to_utf8(source));
  }
  std::vector<std::string> names(sources.size());
  for (bool grown = true; grown;) {
    grown = false;
    std::map<std::string, std::size_t> uses;
    for (const std::string& name : names) ++uses[name];
    for (std::size_t i = 0; i < names.size(); ++i) {
      if ((!names[i].empty() && uses[names[i]] == 1) || aio::is_root(parents[i])) continue;
      const std::string part = to_utf8(parents[i].filename());
      names[i] = names[i].empty() ? part : joined(part, names[i]);
      parents[i] = parents[i].parent_path();
      grown = true;
    }
  }
  return names;
}

class Collector {
public:
  Collector(OpenFiles& files, const aio::Path& checkpoint)
      : files_(files), context_(files.context()),
        destination_(aio::status_if_present(context_, checkpoint)) {}

  void add_source(const aio::Path& path, const std::string& name, bool only_source) {
    const aio::FileStatus status = aio::path_status(context_, path);
    if (is_destination(status)) refuse("{} is both a source and the checkpoint", to_utf8(path));
    add(path, only_source && status.type == aio::FileType::directory ? "" : name, status);
  }

  SourceTree take() { return std::move(tree_); }

private:
  [[nodiscard]] bool is_destination(const aio::FileStatus& status) const {
    return destination_ && status.type == aio::FileType::directory &&
           same_file(status, *destination_);
  }

  void add(const aio::Path& path, const std::string& name, const aio::FileStatus& status) {
    if (status.type == aio::FileType::directory) return add_folder(path, name, status);
    if (status.type != aio::FileType::regular) {
      refuse("{} is neither a regular file nor a folder", to_utf8(path));
    }
    const auto [entry, is_new] =
        tree_.files.try_emplace(name, std::make_shared<SourceFile>(files_, path, status));
    check_limit("the file count", tree_.files.size(), limits::max_files);
    if (!is_new) {
      // A shard may be named both by itself and by its index.
      if (same_file(status, aio::path_status(context_, entry->second->path()))) return;
      refuse("{} and {} would both be stored as {}", to_utf8(entry->second->path()), to_utf8(path),
             quote(name));
    }
    if (safetensors::is_index_name(to_utf8(path.filename()))) add_shards(*entry->second, name);
  }

  void add_folder(const aio::Path& path, const std::string& name, const aio::FileStatus& status) {
    if (is_destination(status)) return;
    if (std::ranges::any_of(open_folders_,
                            [&](const auto& open) { return same_file(open, status); })) {
      refuse("{} is a link to a folder that contains it", to_utf8(path));
    }
    context_.report({"save", 0, 0});
    const std::vector<std::string> children = aio::list_directory(context_, path);
    if (children.empty() && !name.empty()) tree_.empty_directories.push_back(name);
    open_folders_.push_back(status);
    for (const std::string& child : children) {
      const aio::Path child_path = path / from_utf8(child);
      add(child_path, joined(name, child), aio::path_status(context_, child_path));
    }
    open_folders_.pop_back();
  }

  void add_shards(const SourceFile& index, const std::string& name) {
    safetensors::WeightMap weights = parsing(index.path(), download_advice, [&] {
      check_limit("the index's size", index.size_bytes(), limits::max_manifest_bytes);
      return safetensors::parse_index(index.read_text(0, index.size_bytes()));
    });
    const std::size_t slash = name.rfind('/');
    const std::string folder = slash == std::string::npos ? "" : name.substr(0, slash);
    std::set<std::string> shards;
    for (auto& [tensor, shard] : weights) {
      shards.insert(shard);
      shard = joined(folder, shard);
    }
    for (const std::string& shard : shards) {
      const aio::Path path = aio::path_below(index.path().parent_path(), shard);
      const std::optional<aio::FileStatus> status = aio::status_if_present(context_, path);
      if (!status || status->type != aio::FileType::regular) {
        throw Error(
            Fault{.kind = ErrorKind::damaged,
                  .cause = text("the shard {} that the index names is missing", quote(shard)),
                  .operation = "check",
                  .path = to_utf8(index.path()),
                  .advice = "Download the missing shard"});
      }
      add(path, joined(folder, shard), *status);
    }
    tree_.indexes.emplace(name, std::move(weights));
  }

  OpenFiles& files_;
  aio::Context& context_;
  std::optional<aio::FileStatus> destination_;
  std::vector<aio::FileStatus> open_folders_;
  SourceTree tree_;
};

} // namespace

SourceTree collect_sources(OpenFiles& files, const std::vector<aio::Path>& sources,
                           const aio::Path& checkpoint) {
  if (sources.empty()) refuse("there is no source to save");
  std::vector<aio::Path> paths;
  paths.reserve(sources.size());
  for (const aio::Path& source : sources) paths.push_back(aio::tidy_path(source));
  const std::vector<std::string> names = distinct_names(paths);
  Collector collector(files, checkpoint);
  for (std::size_t i = 0; i < paths.size(); ++i) {
    collector.add_source(paths[i], names[i], paths.size() == 1);
  }
  SourceTree tree = collector.take();
  if (tree.files.empty()) refuse("{} holds no file to save", to_utf8(paths.front()));
  return tree;
}

} // namespace dscheckpoint::interop
