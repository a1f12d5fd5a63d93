#include "checkpoint/derive/derivation.hpp"

#include "base/failure.hpp"
#include "format/placeholder.hpp"
#include "format/state/edit.hpp"
#include "store/rival_weights.hpp"

#include <unordered_set>

namespace dscheckpoint::checkpoint {
namespace {

// Applies the patterns to the state tree and to the tensors, but for the `spared` ones.
bool select(Derivation& derivation, PatternSet& patterns, bool keeps,
            const std::unordered_set<std::string>& spared) {
  const bool has_tree = state::is_tree(derivation.state);
  const state::Tree::Tensors before = tensors_in_state(derivation.state);
  const state::Matches matches = std::bind_front(&PatternSet::match, &patterns);
  std::optional<std::string> rest;
  if (has_tree) {
    rest = (keeps ? state::keep_values : state::drop_values)(derivation.state, matches);
  }
  if (rest) derivation.state = *rest;
  const state::Tree::Tensors after = tensors_in_state(derivation.state);
  const std::size_t count = std::erase_if(derivation.tensors, [&](const DerivedTensor& tensor) {
    if (spared.contains(tensor.name)) return false;
    return before.contains(tensor.name) ? !after.contains(tensor.name)
                                        : matches(tensor.name) != keeps;
  });
  if (count > 0) update_state(derivation);
  return rest || count > 0;
}

} // namespace

state::Tree::Tensors tensors_in_state(const std::string& source) {
  if (!state::is_tree(source)) return {};
  const state::Tree tree(source);
  return tree.tensors_in(tree.root());
}

Term Term::part(std::uint64_t offset, std::uint64_t size_bytes) const {
  Term out{dtype, {}, weight};
  for (const Stretch& each : stretches) {
    const std::uint64_t skipped = std::min(offset, each.size_bytes);
    const std::uint64_t taken = std::min(size_bytes, each.size_bytes - skipped);
    if (taken > 0) out.stretches.push_back({each.set, each.tensor, each.offset + skipped, taken});
    offset -= skipped;
    size_bytes -= taken;
    if (size_bytes == 0) break;
  }
  return out;
}

std::uint64_t Term::size_bytes() const {
  std::uint64_t total = 0;
  for (const Stretch& each : stretches) total += each.size_bytes;
  return total;
}

Derivation derive(aio::Context& context, std::shared_ptr<const TensorSet> set) {
  const Manifest& manifest = set->manifest();
  store::add_source(context, set->path(), manifest);
  Derivation out{
      .directories = manifest.directories, .metadata = manifest.metadata, .state = manifest.state};
  std::vector<std::shared_ptr<const Recipe>> recipes(manifest.tensors.size());
  for (const TensorInfo& tensor : manifest.tensors) {
    const std::size_t holder = set->holder(tensor);
    if (!recipes[holder]) {
      const Term whole{tensor.dtype, {{set.get(), holder, 0, set->size_bytes(holder)}}};
      recipes[holder] = std::make_shared<Recipe>(1, whole);
    }
    out.tensors.push_back({tensor.name, tensor.dtype, tensor.shape, recipes[holder]});
  }
  for (const FileInfo& file : manifest.files) {
    const Stretch own{set.get(), manifest.tensors.size() + out.files.size(), 0,
                      own_bytes(manifest, file)};
    out.files.push_back(
        {{.path = file.path, .metadata = file.metadata, .sealed = file.sealed}, own});
    for (const std::size_t index : file.tensors) {
      out.files.back().tensors.push_back(manifest.tensors[index].name);
    }
  }
  if (const Contents* foreign = set->foreign_contents()) {
    for (const FileData& file : foreign->files) out.files.push_back({file});
    out.directories = foreign->directories;
    out.metadata = foreign->metadata;
  }
  out.sets.push_back(std::move(set));
  return out;
}

Manifest outline_of(const Derivation& derivation) {
  Manifest manifest{.metadata = derivation.metadata,
                    .directories = derivation.directories,
                    .state = derivation.state};
  std::unordered_map<std::string_view, std::size_t> indexes;
  for (const DerivedTensor& tensor : derivation.tensors) {
    indexes.emplace(tensor.name, manifest.tensors.size());
    manifest.tensors.push_back({tensor.name, tensor.dtype, tensor.shape});
  }
  // A sealed file cannot hold an alias, so its tensors are the first to become holders.
  std::unordered_map<const Recipe*, std::size_t> holders;
  std::vector<bool> is_in_file(derivation.tensors.size());
  for (const DerivedFile& file : derivation.files) {
    FileInfo info{.path = file.path,
                  .size_bytes = file.stretch ? file.stretch->size_bytes : file.data.size_bytes(),
                  .metadata = file.metadata,
                  .sealed = file.sealed};
    for (const std::string& name : file.tensors) {
      const std::size_t index = info.tensors.emplace_back(indexes.at(name));
      info.size_bytes += derivation.tensors[index].size_bytes();
      holders.emplace(derivation.tensors[index].recipe.get(), index);
      is_in_file[index] = file.sealed;
    }
    manifest.files.push_back(std::move(info));
  }
  for (std::size_t index = 0; index < derivation.tensors.size(); ++index) {
    const DerivedTensor& tensor = derivation.tensors[index];
    const std::size_t holder = holders.emplace(tensor.recipe.get(), index).first->second;
    const DerivedTensor& other = derivation.tensors[holder];
    const bool is_alike = other.dtype == tensor.dtype && other.shape == tensor.shape &&
                          other.axis_order == tensor.axis_order;
    if (holder != index && is_alike && !is_in_file[index])
      manifest.tensors[index].alias_of = holder;
  }
  return manifest;
}

bool keep_only(Derivation& derivation, PatternSet& patterns) {
  const std::size_t count = std::erase_if(derivation.files, [&](const DerivedFile& file) {
    const bool is_index = store::is_weights_index(file.path.substr(file.path.rfind('/') + 1));
    const bool is_placeholder = file.sealed && file.stretch &&
                                format::has_placeholder_size(file.stretch->size_bytes) &&
                                !derivation.state.empty();
    return !file.tensors.empty() || is_index || is_placeholder || !patterns.match(file.path);
  });
  derivation.directories.clear();
  return select(derivation, patterns, true, {}) || count > 0;
}

bool drop(Derivation& derivation, PatternSet& patterns) {
  const Manifest outline = outline_of(derivation);
  std::unordered_set<std::string> in_files;
  std::unordered_set<std::string> leaving;
  std::vector<DerivedFile> files;
  for (std::size_t index = 0; index < outline.files.size(); ++index) {
    DerivedFile& file = derivation.files[index];
    in_files.insert(file.tensors.begin(), file.tensors.end());
    // Without its placeholder, a framework would resume and pass over the missing part in silence.
    if (!patterns.match(file.path) || format::may_be_placeholder(outline.files[index])) {
      files.push_back(std::move(file));
    } else {
      leaving.insert(file.tensors.begin(), file.tensors.end());
    }
  }
  const bool has_fewer_files = files.size() < derivation.files.size();
  derivation.files = std::move(files);
  const bool has_fewer_values = select(derivation, patterns, false, in_files);
  const state::Tree::Tensors named = tensors_in_state(derivation.state);
  std::erase_if(derivation.tensors, [&](const DerivedTensor& tensor) {
    return leaving.contains(tensor.name) && !named.contains(tensor.name);
  });
  return has_fewer_files || has_fewer_values;
}

void check_all_matched(const PatternSet& patterns) {
  if (const auto unused = patterns.first_unmatched()) {
    refuse("the pattern {} matches nothing; inspect the checkpoint for its names", quote(*unused));
  }
}

void update_state(Derivation& derivation, std::span<const DerivedTensor> before) {
  if (!state::is_tree(derivation.state)) return;
  if (before.empty()) before = derivation.tensors;
  std::unordered_map<std::string_view, state::Fate> fates;
  for (std::size_t index = 0; index < before.size(); ++index) {
    const DerivedTensor& now = derivation.tensors[index];
    fates[before[index].name] = {now.name, now.dtype != before[index].dtype};
  }
  derivation.state = state::follow_tensors(derivation.state, [&](std::string_view name) {
    const auto found = fates.find(name);
    return found == fates.end() ? state::Fate() : found->second;
  });
}

} // namespace dscheckpoint::checkpoint
