#include "interop/import/source_tree.hpp"

#include "base/failure.hpp"
#include "dscheckpoint/limits.hpp"
#include "format/names.hpp"
#include "interop/sources.hpp"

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
      : files_(files), context_(files.context()), checkpoint_(checkpoint),
        destination_(checkpoint.empty() ? std::nullopt : find_source(context_, checkpoint)) {}

  void add_source(const aio::Path& path, const std::string& name, bool only_source) {
    const aio::FileStatus status = source_status(context_, path);
    if (is_destination(path, status))
      refuse("{} is both a source and the checkpoint", to_utf8(path));
    if (status.type == aio::FileType::regular && add_conversion(path, name, status)) return;
    add(path, only_source && status.type == aio::FileType::directory ? "" : name, status);
  }

  SourceTree take() {
    // A shard may be named both by itself and by its index.
    std::erase_if(tree_.conversions, [&](const Conversion& conversion) {
      return std::ranges::any_of(torch_shards_, [&](const aio::FileStatus& shard) {
        return same_file(shard, conversion.file->status());
      });
    });
    return std::move(tree_);
  }

private:
  static safetensors::WeightMap weights_of(const std::shared_ptr<SourceFile>& index) {
    index->check_unchanged(); // nothing else would compare it with its recorded hash
    return parsing(index->path(), download_advice, [&] { return read_index(whole_file(index)); });
  }

  bool add_conversion(const aio::Path& path, const std::string& name,
                      const aio::FileStatus& status) {
    const std::string file_name = to_utf8(path.filename());
    const auto file = std::make_shared<SourceFile>(files_, path, status);
    const std::optional<ForeignKind> kind = recognise_foreign(whole_file(file), file_name);
    const bool stays_a_file = kind == ForeignKind::safetensors || kind == ForeignKind::gguf ||
                              (kind == ForeignKind::npz && !has_foreign_name(file_name));
    if (!kind || stays_a_file || safetensors::is_index_name(file_name)) return false;
    Conversion& conversion = tree_.conversions.emplace_back(Conversion{name, *kind, file});
    if (kind != ForeignKind::sharded_set) return true;
    conversion.weights = weights_of(file);
    for (const auto& [tensor, shard] : conversion.weights) {
      if (conversion.shards.contains(shard)) continue;
      torch_shards_.push_back(shard_status(context_, path, shard));
      conversion.shards[shard] = std::make_shared<SourceFile>(
          files_, aio::path_below(path.parent_path(), shard), torch_shards_.back());
    }
    return true;
  }

  [[nodiscard]] bool is_destination(const aio::Path& path, const aio::FileStatus& status) {
    if (checkpoint_.empty() || status.type != aio::FileType::directory) return false;
    // Another rank may have created it meanwhile.
    if (!destination_ && path.filename() == checkpoint_.filename()) {
      destination_ = find_source(context_, checkpoint_);
    }
    return destination_ && same_file(status, *destination_);
  }

  void add(const aio::Path& path, const std::string& name, const aio::FileStatus& status) {
    files_.poll();
    if (status.type == aio::FileType::directory) return add_folder(path, name, status);
    if (status.type != aio::FileType::regular) {
      refuse("{} is neither a regular file nor a folder", to_utf8(path));
    }
    const auto [entry, is_new] =
        tree_.files.try_emplace(name, std::make_shared<SourceFile>(files_, path, status));
    check_limit("the file count", tree_.files.size(), limits::max_files);
    if (!is_new) {
      // A shard may be named both by itself and by its index.
      if (same_file(status, source_status(context_, entry->second->path()))) return;
      refuse("{} and {} would both be stored as {}", to_utf8(entry->second->path()), to_utf8(path),
             quote(name));
    }
    if (safetensors::is_index_name(to_utf8(path.filename()))) add_shards(entry->second, name);
  }

  void add_folder(const aio::Path& path, const std::string& name, const aio::FileStatus& status) {
    if (is_destination(path, status)) return;
    if (std::ranges::any_of(open_folders_,
                            [&](const auto& open) { return same_file(open, status); })) {
      refuse("{} is a link to a folder that contains it", to_utf8(path));
    }
    context_.report({"save", 0, 0});
    check_covered_files_present(context_, path);
    const std::vector<std::string> children = list_source(context_, path);
    if (children.empty() && !name.empty()) tree_.empty_directories.push_back(name);
    open_folders_.push_back(status);
    look_ahead_below(path, children);
    for (const std::string& child : children) {
      // These hold damaged or partial files, which would pass for a part of the model.
      if (format::is_kept_name(child) || format::is_unfinished_name(child)) continue;
      const aio::Path child_path = path / from_utf8(child);
      add(child_path, joined(name, child), source_status(context_, child_path));
    }
    open_folders_.pop_back();
  }

  template <class Names> void look_ahead_below(const aio::Path& folder, const Names& names) {
    if (is_local(folder)) return;
    std::vector<aio::Path> paths;
    for (const std::string& name : names) paths.push_back(aio::path_below(folder, name));
    look_ahead(context_, paths);
  }

  void add_shards(const std::shared_ptr<SourceFile>& index, const std::string& name) {
    safetensors::WeightMap weights = weights_of(index);
    const std::size_t slash = name.rfind('/');
    const std::string folder = slash == std::string::npos ? "" : name.substr(0, slash);
    std::set<std::string> shards;
    for (auto& [tensor, shard] : weights) {
      shards.insert(shard);
      shard = joined(folder, shard);
    }
    look_ahead_below(index->path().parent_path(), shards);
    for (const std::string& shard : shards) {
      const aio::Path path = aio::path_below(index->path().parent_path(), shard);
      add(path, joined(folder, shard), shard_status(context_, index->path(), shard));
    }
    tree_.indexes.emplace(name, std::move(weights));
  }

  OpenFiles& files_;
  aio::Context& context_;
  aio::Path checkpoint_;
  std::optional<aio::FileStatus> destination_;
  std::vector<aio::FileStatus> open_folders_;
  std::vector<aio::FileStatus> torch_shards_;
  SourceTree tree_;
};

} // namespace

TensorFile read_tensor_file(const Region& file) {
  const std::uint64_t length =
      safetensors::parse_header_length(file.read_text(0, 256), file.size_bytes);
  const std::uint64_t data_offset = safetensors::prefix_bytes + length;
  const std::string header = file.read_text(safetensors::prefix_bytes, length);
  return {safetensors::parse_header(header, file.size_bytes - data_offset), data_offset};
}

safetensors::WeightMap read_index(const Region& file) {
  check_limit("the index's size", file.size_bytes, limits::max_manifest_bytes);
  return safetensors::parse_index(file.read_text(0, file.size_bytes));
}

aio::FileStatus shard_status(aio::Context& context, const aio::Path& index,
                             const std::string& shard) {
  const std::optional<aio::FileStatus> status =
      find_source(context, aio::path_below(index.parent_path(), shard));
  if (status && status->type == aio::FileType::regular) return *status;
  throw Error(Fault{.kind = ErrorKind::damaged,
                    .cause = text("the shard {} that the index names is missing", quote(shard)),
                    .operation = "check",
                    .path = to_utf8(index),
                    .advice = "Download the missing shard"});
}

SourceTree collect_sources(OpenFiles& files, const std::vector<aio::Path>& paths,
                           const aio::Path& checkpoint) {
  if (paths.empty()) refuse("there is no source to save");
  const std::vector<std::string> names = distinct_names(paths);
  Collector collector(files, checkpoint);
  for (std::size_t i = 0; i < paths.size(); ++i) {
    collector.add_source(paths[i], names[i], paths.size() == 1);
  }
  SourceTree tree = collector.take();
  if (tree.files.empty() && tree.conversions.empty())
    refuse("{} holds no file to save", to_utf8(paths.front()));
  return tree;
}

} // namespace dscheckpoint::interop
