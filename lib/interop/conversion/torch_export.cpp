#include "interop/conversion/torch_export.hpp"

#include "base/failure.hpp"
#include "checkpoint/derive/derived_set.hpp"
#include "checkpoint/run/resume.hpp"
#include "format/names.hpp"
#include "format/placeholder.hpp"
#include "format/state/edit.hpp"
#include "interop/conversion/changes.hpp"
#include "interop/dcp/metadata_write.hpp"
#include "interop/export/omissions.hpp"
#include "interop/gguf/gguf.hpp"
#include "interop/torch/state_pickler.hpp"
#include "store/rival_weights.hpp"

namespace dscheckpoint::interop {
namespace {

using PickledFiles = std::vector<std::pair<std::string, torch::Pickled>>; // with their paths

// The files of `derivation` are written as they are, and then the torch files.
Export plan_with_pickles(aio::Context& context, Derivation derivation, PickledFiles files) {
  constexpr std::uint64_t alignment = 64; // torch.load(mmap=True) uses the storages in place
  std::size_t next = derivation.tensors.size();
  for (const auto& [path, file] : files) {
    for (const torch::PickledStorage& storage : file.storages) {
      if (const auto* tensor = std::get_if<DerivedTensor>(&storage))
        derivation.tensors.push_back(*tensor);
    }
  }
  Export out{checkpoint::derived_set(context, std::move(derivation))};
  const Manifest& manifest = out.source->manifest();
  for (const FileInfo& file : manifest.files)
    out.plan.files.push_back({file.path, file.size_bytes, &file});
  out.plan.directories = manifest.directories;
  for (auto& [path, pickled] : files) {
    OutputFile& file = out.plan.files.emplace_back(OutputFile{.path = path});
    file.add_entry("archive/data.pkl", std::move(pickled.pickle), nullptr, alignment);
    file.add_entry("archive/byteorder", "little", nullptr, alignment);
    for (std::size_t key = 0; const torch::PickledStorage& storage : pickled.storages) {
      const auto* bytes = std::get_if<std::string>(&storage);
      file.add_entry(text("archive/data/{}", key++), bytes != nullptr ? *bytes : "",
                     bytes != nullptr ? nullptr : &manifest.tensors[next++], alignment);
    }
    file.add_entry("archive/version", "3\n", nullptr, alignment);
    file.end_zip();
  }
  return out;
}

// Returns the values that stand for a framework's files, by path. None if the state is not of that
// kind.
std::optional<std::vector<json::Member>> files_in_state(const Manifest& manifest,
                                                        const json::Value& root) {
  if (!state::is_mapping_tag(state::tag_of(root))) return std::nullopt;
  std::set<std::string_view> placeholders;
  for (const FileInfo& file : manifest.files) {
    if (format::may_be_placeholder(file)) placeholders.insert(file.path);
  }
  std::vector<json::Member> entries = state::named_entries_of(root);
  if (entries.size() != state::entries_in(root.at(state::tag_of(root))).size()) return std::nullopt;
  // DeepSpeed's adapter notes which rank wrote what, and leaves its placeholders out of the
  // manifest.
  const bool is_deepspeeds =
      std::erase_if(entries, [](const json::Member& entry) { return entry.key == "writers"; }) > 0;
  const auto is_file = [&](const json::Member& entry) {
    return is_deepspeeds ? entry.key.ends_with("_states.pt") : placeholders.contains(entry.key);
  };
  const bool has_any = !entries.empty() || !manifest.files.empty();
  return has_any && std::ranges::all_of(entries, is_file) ? std::optional(entries) : std::nullopt;
}

// torchtitan keeps its state in such a folder, and Accelerate a sharded state of FSDP.
struct DcpFolder {
  std::string metadata_path;
  std::vector<dcp::Entry> entries;

  [[nodiscard]] std::string path_of(const dcp::Entry& entry) const {
    return metadata_path.substr(0, metadata_path.rfind('/') + 1) + entry.items.front().file;
  }
};

DcpFolder pickle_items(torch::PickleSource& source, const std::string& metadata_path,
                       const json::Value& root, PickledFiles& files) {
  DcpFolder folder{metadata_path, {}};
  for (auto& [entry, node] : dcp::flatten(root)) {
    entry.items.push_back({text("__0_{}{}", folder.entries.size(), dcp::data_extension)});
    files.emplace_back(folder.path_of(entry), torch::StatePickler(source, node).run());
    if (state::tag_of(node) == "tensor") {
      const DerivedTensor& tensor = *source.tensors.at(node.at("tensor").string());
      entry.is_tensor = true;
      entry.dtype = tensor.dtype;
      entry.shape = tensor.shape;
    }
    folder.entries.push_back(std::move(entry));
  }
  return folder;
}

void add_metadata(ExportPlan& plan, DcpFolder& folder) {
  std::unordered_map<std::string_view, std::uint64_t> sizes_bytes;
  for (const OutputFile& file : plan.files) sizes_bytes.emplace(file.path, file.size_bytes);
  for (dcp::Entry& entry : folder.entries)
    entry.items.front().size_bytes = sizes_bytes.at(folder.path_of(entry));
  std::string content = dcp::encode_metadata(folder.entries);
  plan.files.push_back({folder.metadata_path, content.size(), nullptr, std::move(content)});
}

// Files that a callback has put into a step's folder are no part of its checkpoint.
void add_users_files(aio::Context& context, const store::Place& place, Derivation& derivation) {
  std::set<std::string> own{to_utf8(store::manifest_path(place).filename())};
  for (const FileInfo& file : derivation.sets.front()->manifest().files)
    own.insert(file.path.substr(0, file.path.find('/')));
  std::set<std::string> left_out;
  std::uint64_t room_bytes = most_small_file_bytes;
  for (const std::string& name : list_source(context, place)) {
    if (own.contains(name) || name.ends_with("_states.pt") || format::parse_own_name(name) ||
        format::is_bookkeeping_name(name))
      continue;
    const std::optional<aio::FileStatus> status = find_source(context, place / from_utf8(name));
    if (!status || status->type != aio::FileType::regular || status->size_bytes > room_bytes) {
      left_out.insert(name);
      continue;
    }
    room_bytes -= status->size_bytes;
    derivation.files.push_back(
        {{name, Region::holding(read_source_file(context, place / from_utf8(name))).data()}});
  }
  if (!left_out.empty())
    context.warn(text("copy {} yourself, as that is no part of the checkpoint", listed(left_out)));
}

} // namespace

Export plan_torch_file(aio::Context& context, Derivation derivation, const std::string& name,
                       bool skips_unknown) {
  if (name.empty()) refuse("the output is one file, so its path cannot end in a slash");
  if (derivation.metadata.contains(std::string(gguf::types_key))) {
    refuse("it is quantised, and a torch file cannot record its GGUF types; write a .safetensors "
           "file");
  }
  add_weight_files(derivation);
  std::vector<std::string> warnings;
  if (!state::is_tree(derivation.state)) {
    if (derivation.tensors.empty())
      refuse("it holds no tensors; load it to a folder to get its files");
    if (!derivation.state.empty())
      warnings.emplace_back("left out the state, which is not that of a Python program");
    std::vector<std::string> names;
    for (const DerivedTensor& tensor : derivation.tensors) names.push_back(tensor.name);
    derivation.state = state::flat_state(names);
  }
  torch::PickleSource source(context, derivation);
  source.skips_unknown = skips_unknown;
  const state::Tree::Tensors written = source.tree.tensors_in(source.tree.root());
  std::set<std::string> left_out;
  const Manifest outline = checkpoint::outline_of(derivation);
  for (const FileInfo& file : outline.files) {
    const bool is_index = store::is_weights_index(file.path.substr(file.path.rfind('/') + 1));
    if (file.tensors.empty() && !is_index && !format::may_be_placeholder(file))
      left_out.insert(file.path);
  }
  for (const DerivedTensor& tensor : derivation.tensors) {
    if (!written.contains(tensor.name)) left_out.insert(tensor.name);
  }
  if (!left_out.empty())
    warnings.push_back(text("left out {}, as a torch file holds only the state", listed(left_out)));
  PickledFiles files;
  files.emplace_back(name, torch::StatePickler(source, source.tree.root()).run());
  derivation.files.clear();
  derivation.directories.clear();
  Export out = plan_with_pickles(context, std::move(derivation), std::move(files));
  out.plan.warnings = std::move(warnings);
  return out;
}

Export plan_native(aio::Context& context, const Origin& origin, const std::string& name) {
  const store::Place place = origin.chosen();
  if (!origin_at(context, place).names.empty() || find_foreign(context, place)) {
    refuse("{} is neither an adapter's checkpoint nor a folder of such steps. What a framework has "
           "written by itself needs no conversion",
           to_utf8(place));
  }
  Derivation derivation = checkpoint::derive(context, open(context, place, {}));
  const Manifest& manifest = derivation.sets.front()->manifest();
  if (manifest.run && !manifest.run->pruned.empty())
    throw Error(checkpoint::pruned_fault(place, manifest.run->pruned));
  if (!state::is_tree(derivation.state))
    refuse("{} was not saved by an adapter; `dscheckpoint load` gives its files back",
           to_utf8(place));
  torch::PickleSource source(context, derivation);
  // torchtitan's own manager saves the whole state as one DCP folder.
  const std::optional<std::vector<json::Member>> values =
      manifest.metadata.contains("torchtitan")
          ? std::vector<json::Member>{{".metadata", source.tree.root()}}
          : files_in_state(manifest, source.tree.root());
  if (!values) return plan_torch_file(context, std::move(derivation), name, false);

  const std::string folder = origin.tag.empty() ? "" : origin.tag + "/";
  PickledFiles files;
  std::vector<DcpFolder> dcp_folders;
  std::set<std::string_view> paths;
  for (const json::Member& value : *values) {
    paths.insert(value.key);
    const std::string path = folder + std::string(value.key);
    parsing(place / from_utf8(value.key), {}, [&] {
      if (("/" + path).ends_with("/.metadata")) {
        dcp_folders.push_back(pickle_items(source, path, value.value, files));
      } else {
        files.emplace_back(path, torch::StatePickler(source, value.value).run());
      }
    });
  }
  std::erase_if(derivation.files,
                [&](const DerivedFile& file) { return paths.contains(file.path); });
  add_users_files(context, place, derivation);
  for (DerivedFile& file : derivation.files) file.path.insert(0, folder);
  if (!folder.empty()) derivation.files.push_back({{"latest", Region::holding(origin.tag).data()}});
  Export out = plan_with_pickles(context, std::move(derivation), std::move(files));
  for (DcpFolder& each : dcp_folders) add_metadata(out.plan, each);
  out.is_folder = true;
  return out;
}

} // namespace dscheckpoint::interop
