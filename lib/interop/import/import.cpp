#include "interop/import/import.hpp"

#include "base/failure.hpp"
#include "format/names.hpp"
#include "interop/dcp/dcp.hpp"
#include "interop/gguf/gguf.hpp"
#include "interop/import/convert.hpp"
#include "interop/safetensors/shard_set.hpp"
#include "interop/sources.hpp"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>

namespace dscheckpoint::interop {
namespace {

using TensorFiles = std::map<std::string, TensorFile>; // by stored path

std::set<std::string> shards_of(const safetensors::WeightMap& weights) {
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : weights) shards.insert(shard);
  return shards;
}

// Text is ruled out unchecked, so that an edited README does not keep a sealed model from loading.
// No flipped bit can make text of a safetensors file, whose first bytes include zeros.
bool has_safetensors_start(const std::shared_ptr<SourceFile>& file) {
  std::string start(std::min<std::uint64_t>(file->size_bytes(), 512), '\0');
  file->read_unchecked(0, std::as_writable_bytes(std::span(start)));
  if (start.find('\0') == std::string::npos) return false;
  return starts_as_safetensors(file->cover() != nullptr ? whole_file(file).read_text(0, 512)
                                                        : start);
}

TensorFiles read_headers(aio::Context& context, const SourceTree& tree) {
  std::set<std::string> shards;
  for (const auto& [name, weights] : tree.indexes) shards.merge(shards_of(weights));
  TensorFiles files;
  for (const auto& [name, file] : tree.files) {
    const std::string file_name = to_utf8(file->path().filename());
    const bool is_named = name.ends_with(safetensors::extension) && !is_companion_name(file_name);
    // A checkpoint's own file is passed over in a folder. ID-N.sealed can be named by itself.
    const bool may_be_model = tree.files.size() == 1 || !format::parse_own_name(file_name);
    const Region bytes = whole_file(file);
    const auto add = [&, &path = name] { files.emplace(path, read_tensor_file(bytes)); };
    if (is_named || shards.contains(name)) {
      parsing(file->path(), download_advice, add);
    } else if (may_be_model && has_safetensors_start(file)) {
      try {
        add();
      } catch (const Error& error) { // under another name it may be any file
        if (error.kind() != ErrorKind::damaged || !error.fault().path.empty()) throw;
        context.warn(text("{} starts as a safetensors file, and is stored as a plain one: {}",
                          to_utf8(file->path()), error.fault().cause));
      }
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

using SecondCopies = std::set<std::pair<std::string, std::string>>; // stored path, tensor

// Warns of all that the shards of a set hold beyond their index.
SecondCopies review_set(aio::Context& context, const aio::Path& index,
                        const safetensors::WeightMap& weights, const TensorFiles& files,
                        const std::vector<std::string>& unindexed) {
  std::set<std::string> shards = shards_of(weights);
  for (std::string& leftover : leftover_shards(weights, unindexed)) {
    shards.insert(std::move(leftover));
  }
  ShardContents contents;
  for (const std::string& shard : shards) {
    for (const auto& entry : files.at(shard).header.tensors) contents[shard].push_back(entry.name);
  }
  const Surplus surplus = find_surplus(weights, contents);
  SecondCopies copies;
  for (const Duplicates& duplicates : surplus.duplicates) {
    for (const std::string& tensor : duplicates.tensors) copies.emplace(duplicates.other, tensor);
    context.warn(text("{}: {}; it is named {}", to_utf8(index), duplicates_text(duplicates),
                      quote(duplicates.other + ":NAME")));
  }
  for (const auto& [shard, tensors] : surplus.unlisted) {
    context.warn(text("{}: {}", to_utf8(index), unlisted_text(shard, tensors)));
  }
  return copies;
}

SecondCopies check_sets(aio::Context& context, const SourceTree& tree, const TensorFiles& files) {
  std::set<std::string> indexed;
  for (const auto& [name, weights] : tree.indexes) indexed.merge(shards_of(weights));
  std::vector<std::string> unindexed;
  for (const auto& [name, file] : files) {
    if (!indexed.contains(name)) unindexed.push_back(name);
  }
  SecondCopies copies;
  for (const auto& index : tree.indexes) {
    const aio::Path& path = tree.files.at(index.first)->path();
    parsing(path, index_advice, [&] { check_index(index.second, files); });
    copies.merge(review_set(context, path, index.second, files, unindexed));
  }
  return copies;
}

// The files that share a tensor name with another, and the other shards of their sets. A second
// copy within a set does not count: the index says which one has the name.
std::set<std::string> files_to_qualify(const SourceTree& tree, const TensorFiles& files,
                                       const SecondCopies& copies) {
  if (files.size() == 1) return {};
  std::set<std::string> clashing;
  std::unordered_map<std::string_view, const std::string*> first_holder;
  for (const auto& [name, file] : files) {
    for (const safetensors::Entry& entry : file.header.tensors) {
      if (!copies.empty() && copies.contains({name, entry.name})) continue;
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

} // namespace

Contents describe_sources(OpenFiles& files, const SourceTree& tree, const Unknown& unknown,
                          bool in_group) {
  TensorFiles tensor_files = read_headers(files.context(), tree);
  const SecondCopies copies = check_sets(files.context(), tree, tensor_files);
  const std::set<std::string> qualified = files_to_qualify(tree, tensor_files, copies);
  Contents contents{.directories = tree.empty_directories};
  for (const auto& [name, source] : tree.files) {
    const auto found = tensor_files.find(name);
    if (found == tensor_files.end()) {
      contents.files.push_back({name, {source, 0, source->size_bytes()}});
      continue;
    }
    auto& [header, data_offset] = found->second;
    FileData file{name, {source, 0, data_offset}, {}, std::move(header.metadata)};
    const bool qualify_all = qualified.contains(name);
    for (safetensors::Entry& entry : header.tensors) {
      const bool qualify = qualify_all || (!copies.empty() && copies.contains({name, entry.name}));
      file.tensors.push_back(qualify ? text("{}:{}", name, entry.name) : entry.name);
      contents.tensors.push_back({file.tensors.back(), entry.dtype, std::move(entry.shape),
                                  Data(source, data_offset + entry.offset, entry.size_bytes)});
    }
    contents.files.push_back(std::move(file));
  }
  convert_sources(files, tree.conversions, contents, unknown, in_group);
  return contents;
}

Contents open_foreign(OpenFiles& files, const aio::Path& path, ForeignKind kind,
                      const Unknown& unknown) {
  switch (kind) {
  case ForeignKind::safetensors:
  case ForeignKind::sharded_set:
    return describe_sources(files, collect_sources(files, {path}, {}), unknown);
  case ForeignKind::gguf: return gguf::open(files, path);
  case ForeignKind::dcp: return dcp::open(files, path, unknown);
  default: break;
  }
  if (!has_readable_tensors(kind)) {
    throw Error(Fault{
        .cause = text("the format {} is checked, but its tensors are not read", to_string(kind)),
        .path = to_utf8(path)});
  }
  const auto file = std::make_shared<SourceFile>(files, path, source_status(files.context(), path));
  Contents contents;
  convert_sources(files, {{to_utf8(path.filename()), kind, file}}, contents, unknown);
  if (contents.tensors.empty()) file->check_unchanged(); // no tensor will ask for that
  return contents;
}

Contents open_folder(OpenFiles& files, const aio::Path& folder) {
  return describe_sources(files, collect_sources(files, {folder}, {}), Unknown::refused);
}

} // namespace dscheckpoint::interop
