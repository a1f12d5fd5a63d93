// Source files become tensors, state and attachments.
#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "checkpoint/writer.hpp"
#include "dscheckpoint/files.hpp"
#include "interop/convert.hpp"

#include "aio/location.hpp"
#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>

namespace dscheckpoint {
namespace interop {
namespace {

using TensorFiles = std::map<std::string, TensorFile>; // by stored path

std::set<std::string> shards_of(const safetensors::WeightMap& weights) {
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : weights) shards.insert(shard);
  return shards;
}

TensorFiles read_headers(const SourceTree& tree) {
  std::set<std::string> shards;
  for (const auto& [name, weights] : tree.indexes) shards.merge(shards_of(weights));
  TensorFiles files;
  for (const auto& [name, file] : tree.files) {
    const bool companion = is_companion_name(to_utf8(file->path().filename()));
    if (shards.contains(name) || (name.ends_with(safetensors::extension) && !companion)) {
      const Region bytes = whole_file(file);
      files.emplace(
          name, parsing(file->path(), download_advice, [&] { return read_tensor_file(bytes); }));
    }
  }
  return files;
}

void check_index(const safetensors::WeightMap& weights, const TensorFiles& files) {
  std::map<std::string_view, std::unordered_set<std::string_view>> held;
  for (const auto& [tensor, shard] : weights) {
    const auto [names, is_new] = held.try_emplace(shard);
    if (is_new) {
      for (const auto& entry : files.at(shard).header.tensors) names->second.insert(entry.name);
    }
    if (!names->second.contains(tensor)) {
      malformed("the index puts tensor {} in {}, where it is missing", quote(tensor), quote(shard));
    }
  }
}

// The files that share a tensor name with another, and the other shards of their sets.
std::set<std::string> files_to_qualify(const SourceTree& tree, const TensorFiles& files) {
  if (files.size() == 1) return {};
  std::set<std::string> clashing;
  std::unordered_map<std::string_view, const std::string*> first_holder;
  for (const auto& [name, file] : files) {
    for (const safetensors::Entry& entry : file.header.tensors) {
      const auto [holder, is_new] = first_holder.try_emplace(entry.name, &name);
      if (!is_new) clashing.insert({name, *holder->second});
    }
  }
  for (const auto& [name, weights] : tree.indexes) {
    std::set<std::string> shards = shards_of(weights);
    if (std::ranges::any_of(shards, [&](const auto& shard) { return clashing.contains(shard); })) {
      clashing.merge(shards);
    }
  }
  return clashing;
}

Contents describe(aio::Context& context, const SourceTree& tree) {
  TensorFiles tensor_files = read_headers(tree);
  for (const auto& index : tree.indexes) {
    parsing(tree.files.at(index.first)->path(), index_advice,
            [&] { check_index(index.second, tensor_files); });
  }
  const std::set<std::string> qualified = files_to_qualify(tree, tensor_files);
  Contents contents{.directories = tree.empty_directories};
  for (const auto& [name, source] : tree.files) {
    const auto found = tensor_files.find(name);
    if (found == tensor_files.end()) {
      contents.files.push_back({name, {source, 0, source->size_bytes()}});
      continue;
    }
    auto& [header, data_offset] = found->second;
    FileData file{name, {source, 0, data_offset}, {}, std::move(header.metadata)};
    const std::string prefix = qualified.contains(name) ? name + ":" : "";
    for (safetensors::Entry& entry : header.tensors) {
      file.tensors.push_back(prefix + entry.name);
      contents.tensors.push_back({file.tensors.back(), entry.dtype, std::move(entry.shape),
                                  Data(source, data_offset + entry.offset, entry.size_bytes)});
    }
    contents.files.push_back(std::move(file));
  }
  convert_sources(context, tree.conversions, contents);
  return contents;
}

} // namespace

Contents open_foreign(OpenFiles& files, const aio::Path& path, ForeignKind kind) {
  if (kind == ForeignKind::safetensors || kind == ForeignKind::sharded_set) {
    return describe(files.context(), collect_sources(files, {path}, {}));
  }
  const auto file =
      std::make_shared<SourceFile>(files, path, aio::path_status(files.context(), path));
  Contents contents;
  convert_sources(files.context(), {{to_utf8(path.filename()), kind, file}}, contents);
  return contents;
}

Contents open_folder(OpenFiles& files, const aio::Path& folder) {
  return describe(files.context(), collect_sources(files, {folder}, {}));
}

void confirm_foreign(const Contents& contents) {
  std::unordered_set<const Source*> checked{nullptr};
  for (const TensorData& tensor : contents.tensors) {
    if (checked.insert(tensor.data.source()).second) tensor.data.source()->check_unchanged();
  }
}

} // namespace interop

SaveResult save_files(const std::vector<std::filesystem::path>& sources,
                      const std::filesystem::path& checkpoint, const SaveOptions& options,
                      const Metadata& metadata) {
  aio::Context context(options.io);
  const aio::Path directory = aio::locate(context, checkpoint);
  std::vector<aio::Path> paths;
  paths.reserve(sources.size());
  for (const aio::Path& source : sources) paths.push_back(aio::locate(context, source));
  interop::OpenFiles files(context);
  Contents contents = interop::describe(context, interop::collect_sources(files, paths, directory));
  contents.metadata = metadata;
  return context.with_statistics(
      [&] { return checkpoint::write(context, contents, directory, options); });
}

} // namespace dscheckpoint
