#include "interop/orbax/check.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "format/json.hpp"
#include "interop/check/file_check.hpp"
#include "interop/orbax/ocdbt.hpp"
#include "interop/orbax/zarr.hpp"
#include "interop/sources.hpp"

#include <algorithm>
#include <set>

namespace dscheckpoint::interop::orbax {
namespace {

constexpr std::string_view unfinished_mark = ".orbax-checkpoint-tmp";
constexpr std::string_view step_metadata = "_CHECKPOINT_METADATA";
constexpr std::string_view tree_metadata = "_METADATA";
constexpr std::string_view database_manifest = "manifest.ocdbt";
constexpr std::string_view commit_marker = "commit_success.txt";
constexpr std::string_view version_1_marker = "orbax.checkpoint";

bool is_unfinished(const aio::Path& folder) {
  return to_utf8(folder.filename()).find(unfinished_mark) != std::string::npos;
}

class FolderCheck {
public:
  FolderCheck(aio::Context& context, const aio::Path& folder, ForeignReport& report)
      : context_(context), folder_(folder), report_(report), open_files_(context) {
    list_files("");
  }

  void run(Reading reading) {
    check_commit();
    std::set<std::string> trees;
    for (const auto& [path, file] : files_) {
      const std::size_t start = path.rfind('/') + 1;
      const std::string_view name = std::string_view(path).substr(start);
      const bool is_inner = path.find("ocdbt.process_") != std::string::npos;
      if (!is_inner &&
          (name == tree_metadata || name == database_manifest || name == "_sharding")) {
        trees.insert(path.substr(0, start));
      }
    }
    for (const std::string& tree : trees) {
      collecting_faults(report_, folder_ / from_utf8(tree), [&] { check_tree(tree); });
    }
    if (!report_.faults.empty() || reading != Reading::everything) return;
    report_.size_bytes = 0;
    for (const auto& file : files_) {
      scanning(context_, file.second->path(), report_, [&](FileScan& scan) {
        std::ranges::move(scan.read_all({}).faults, std::back_inserter(report_.faults));
      });
    }
  }

private:
  using Values = std::map<std::string, Region>; // by key

  void list_files(const std::string& prefix) {
    context_.poll();
    for (const std::string& name : list_source(context_, folder_ / from_utf8(prefix))) {
      const aio::Path path = folder_ / from_utf8(prefix + name);
      const auto own = find_source(context_, path, aio::Links::keep);
      if (own && own->type == aio::FileType::directory) list_files(prefix + name + "/");
      const auto status =
          own && own->type == aio::FileType::link ? find_source(context_, path) : own;
      if (!status || status->type != aio::FileType::regular) continue;
      files_[prefix + name] = std::make_shared<SourceFile>(open_files_, path, *status);
      report_.size_bytes += status->size_bytes;
      check_limit("the file count", files_.size(), limits::max_files);
    }
  }

  [[noreturn]] void fail_in(const std::string& path, std::string cause,
                            std::optional<std::uint64_t> offset = {}) const {
    throw Error(Fault{.kind = ErrorKind::damaged,
                      .cause = std::move(cause),
                      .operation = "check",
                      .path = to_utf8(folder_ / from_utf8(path)),
                      .offset = offset,
                      .advice = "Use another copy of this checkpoint, or an earlier one"});
  }

  [[nodiscard]] Region file_at(const std::string& path) const {
    const auto found = files_.find(path);
    if (found == files_.end()) fail_in(path, "the file is missing");
    return whole_file(found->second);
  }

  [[nodiscard]] json::Document document_at(const std::string& path) const {
    const Region file = file_at(path);
    return parsing(folder_ / from_utf8(path), {}, [&] { return read_python_json(file); });
  }

  void check_commit() const {
    const std::string path(step_metadata);
    const bool is_marked = files_.contains(std::string(commit_marker));
    std::optional<json::Document> document;
    // Older checkpoints may lack the step's metadata. Orbax's v1 API refuses one of its own that
    // does.
    const bool has_metadata =
        files_.contains(path) || files_.contains(std::string(version_1_marker));
    if (!is_unfinished(folder_) && has_metadata) document.emplace(document_at(path));
    const auto time = document ? document->root().find("commit_timestamp_nsecs") : std::nullopt;
    if (is_unfinished(folder_) || (time && time->type() == json::Type::null && !is_marked)) {
      throw Error(
          Fault{.kind = ErrorKind::incomplete,
                .cause = "Orbax has not committed this save",
                .advice = "If it is still running, wait for it; else use an earlier checkpoint"});
    }
    const auto handlers = document ? document->root().find("item_handlers") : std::nullopt;
    if (!handlers || handlers->type() == json::Type::null) return;
    if (handlers->type() != json::Type::object) return check_item("", *handlers);
    for (const json::Member& item : handlers->members()) {
      // The descriptor holds no saved state, and no load reads it.
      if (item.key != "descriptor") check_item(text("{}/", item.key), item.value);
    }
  }

  void check_item(const std::string& prefix, const json::Value& handler) const {
    const auto first = files_.lower_bound(prefix);
    if (first == files_.end() || !first->first.starts_with(prefix))
      fail_in(prefix, "the item is missing");
    const std::string_view name = handler.type() == json::Type::string ? handler.string() : "";
    if (name.ends_with("StandardCheckpointHandler") || name.ends_with("PyTreeCheckpointHandler") ||
        name.ends_with(".PyTreeHandler")) {
      static_cast<void>(file_at(prefix + std::string(tree_metadata)));
    } else if (name.ends_with("JsonCheckpointHandler") && files_.contains(prefix + "metadata")) {
      static_cast<void>(document_at(prefix + "metadata"));
    }
  }

  // Runs `work` on the array that a key belongs to, and names that in its one fault.
  void about_array(const std::string& key, const aio::Path& place,
                   const std::function<void()>& work) {
    const std::string name = key.substr(0, key.find('/'));
    if (broken_.contains(name)) return;
    collecting_faults(report_, place, [&] {
      amending(work, [&](Fault& fault) {
        broken_.insert(name);
        fault.tensors = {name};
      });
    });
  }

  Values values_of(const std::string& tree, bool in_database) {
    Values values;
    if (!in_database) {
      for (auto file = files_.lower_bound(tree);
           file != files_.end() && file->first.starts_with(tree); ++file) {
        values[file->first.substr(tree.size())] = whole_file(file->second);
      }
      return values;
    }
    const auto open = [&](const std::string& path, std::uint64_t offset, std::uint64_t size_bytes) {
      const Region file = file_at(tree + path);
      if (fits(offset, size_bytes, file.size_bytes)) return file.part(offset, size_bytes);
      fail_in(tree + path, text("the file is truncated: it has {} bytes", file.size_bytes),
              file.size_bytes);
    };
    const std::string manifest = tree + std::string(database_manifest);
    parsing(folder_ / from_utf8(manifest), {}, [&] {
      walk_ocdbt(file_at(manifest), open, [&](const std::string& key, const auto& value) {
        context_.poll();
        check_limit("the size of all keys", key_bytes_ += key.size() + 128,
                    limits::max_manifest_bytes);
        about_array(key, folder_ / from_utf8(tree), [&] { values[key] = value(); });
      });
    });
    return values;
  }

  static void check_array(const Values& values, const std::string& name, bool has_every_chunk) {
    auto description = values.find(name + "/.zarray");
    if (description == values.end()) description = values.find(name + "/zarr.json");
    if (description == values.end()) malformed("the array {} is missing", quote(name));
    const ZarrArray array = parse_zarr(description->second.read_text(0, 1 << 20));
    std::uint64_t count = 0;
    for (auto value = values.lower_bound(name + "/");
         value != values.end() && value->first.starts_with(name + "/"); ++value) {
      const std::string_view rest = std::string_view(value->first).substr(name.size() + 1);
      if (rest.find_first_not_of("c0123456789./") != rest.npos) continue;
      check_chunk(array, value->second);
      ++count;
    }
    if (has_every_chunk && count < array.chunk_count) {
      malformed("the array {} has {} of its {}", quote(name), count,
                counted(array.chunk_count, "chunk"));
    }
  }

  // The arrays that _METADATA lists, named by their keys with dots between them.
  static std::set<std::string> listed_arrays(const json::Value& root) {
    std::set<std::string> names;
    for (const json::Member& leaf : root.at("tree_metadata").members()) {
      const json::Value value = leaf.value.at("value_metadata");
      const std::string_view type = value.at("value_type").string();
      const auto skipped = value.find("skip_deserialize");
      if ((skipped && skipped->boolean()) ||
          (type != "jax.Array" && type != "np.ndarray" && type != "scalar"))
        continue;
      std::string name;
      for (const json::Value& key : leaf.value.at("key_metadata").elements())
        name += text(".{}", key.at("key").string());
      if (!name.empty()) names.insert(name.substr(1));
    }
    return names;
  }

  void check_tree(const std::string& tree) {
    broken_.clear();
    bool in_database = files_.contains(tree + std::string(database_manifest));
    bool has_every_chunk = false; // else one that holds only the fill value is left out
    std::set<std::string> names;
    // Early releases kept the tree's structure in a file named "checkpoint" instead.
    const bool needs_metadata = !files_.contains(tree + "checkpoint") &&
                                (files_.contains(tree + "_sharding") ||
                                 files_.contains(tree + "array_metadatas/process_0"));
    if (const std::string path = tree + std::string(tree_metadata);
        needs_metadata || files_.contains(path)) {
      const json::Document document = document_at(path);
      const auto is_set = [&](std::string_view key) {
        const auto flag = document.root().find(key);
        return flag && flag->type() == json::Type::boolean && flag->boolean();
      };
      names =
          parsing(folder_ / from_utf8(path), {}, [&] { return listed_arrays(document.root()); });
      in_database = in_database || (is_set("use_ocdbt") && !names.empty());
      has_every_chunk = is_set("store_array_data_equal_to_fill_value");
    }
    if (files_.contains(tree + "_sharding")) static_cast<void>(document_at(tree + "_sharding"));
    const Values values = values_of(tree, in_database);
    for (const auto& [key, value] : values) {
      if (key.ends_with("/.zarray") || key.ends_with("/zarr.json"))
        names.insert(key.substr(0, key.rfind('/')));
    }
    report_.tensor_count += names.size();
    for (const std::string& name : names) {
      context_.poll();
      about_array(name, folder_ / from_utf8(in_database ? tree : tree + name),
                  [&] { check_array(values, name, has_every_chunk); });
    }
  }

  aio::Context& context_;
  const aio::Path& folder_;
  ForeignReport& report_;
  OpenFiles open_files_;
  std::map<std::string, std::shared_ptr<SourceFile>> files_; // by their paths below the folder
  std::set<std::string> broken_;                             // the arrays that have a fault
  std::uint64_t key_bytes_ = 0;
};

} // namespace

bool is_checkpoint(const aio::Path& folder, const std::vector<std::string>& sorted_names) {
  const auto has = [&](std::string_view name) {
    return std::ranges::binary_search(sorted_names, name);
  };
  return is_unfinished(folder) || has(step_metadata) || has(version_1_marker) ||
         has(database_manifest) ||
         (has(tree_metadata) && (has("_sharding") || has(commit_marker) || has("d")));
}

void check(aio::Context& context, const aio::Path& folder, Reading reading, ForeignReport& report) {
  FolderCheck(context, folder, report).run(reading);
}

} // namespace dscheckpoint::interop::orbax
