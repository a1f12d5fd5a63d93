#include "interop/export/export_plan.hpp"
#include "format/names.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "checkpoint/derive/derivation.hpp"
#include "format/state/edit.hpp"
#include "interop/numpy/npy.hpp"
#include "interop/numpy/npz_plan.hpp"
#include "interop/safetensors/safetensors.hpp"
#include "store/rival_weights.hpp"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

namespace dscheckpoint::interop {
namespace {

// Matches names against the patterns, and remembers which patterns have matched something.
class Selection {
public:
  explicit Selection(const std::vector<std::string>& patterns) : patterns_(patterns) {}

  bool takes(std::string_view name) { return patterns_.empty() || patterns_.match(name); }

  void check_all_used() const { checkpoint::check_all_matched(patterns_); }

private:
  checkpoint::PatternSet patterns_;
};

// The user's metadata, then that of the files which the tensors came from.
Metadata merged_metadata(const Manifest& manifest, const std::vector<bool>& chosen) {
  Metadata metadata = manifest.metadata;
  for (const FileInfo& file : manifest.files) {
    if (std::ranges::any_of(file.tensors, [&](std::size_t index) { return chosen[index]; })) {
      metadata.insert(file.metadata.begin(), file.metadata.end());
    }
  }
  // transformers refuses a file that does not name its framework.
  if (!manifest.state.empty()) metadata.try_emplace("format", "pt");
  return metadata;
}

std::vector<NamedTensor> name_tensors(const Manifest& manifest, const std::vector<bool>& chosen,
                                      const std::string& prefix) {
  std::vector<NamedTensor> named;
  std::vector<std::string_view> names;
  for (std::size_t i = 0; i < chosen.size(); ++i) {
    if (!chosen[i]) continue;
    named.push_back({{}, &manifest.tensors[i]});
    names.push_back(manifest.tensors[i].name);
  }
  for (std::size_t i = 0; const std::string_view name : stripped_names(std::move(names), prefix)) {
    named[i++].name = name;
  }
  return named;
}

// torch.compile and DistributedDataParallel put a prefix before every name of the model in them.
void warn_of_wrapper(const Manifest& manifest, const std::vector<bool>& chosen,
                     const std::string& stripped, ExportPlan& plan) {
  const std::vector<NamedTensor> named = name_tensors(manifest, chosen, stripped);
  if (named.empty()) return;
  const std::string_view first = named.front().name;
  std::size_t end = 0;
  for (std::size_t at = 0, dot = first.find('.'); dot != first.npos;
       at = dot + 1, dot = first.find('.', at)) {
    const std::string_view part = first.substr(at, dot - at);
    const auto has_prefix = [&](const auto& each) {
      return each.name.starts_with(first.substr(0, dot + 1));
    };
    if (!std::ranges::all_of(named, has_prefix)) break;
    if (part == "_orig_mod" || part == "module") end = dot + 1;
  }
  if (end == 0) return;
  plan.warnings.push_back(
      text("every name starts with {}, as under torch.compile or DistributedDataParallel; "
           "for the plain model's names, strip the prefix {}",
           quote(first.substr(0, end)), quote(stripped + std::string(first.substr(0, end)))));
}

std::vector<OutputFile> plan_tensors(const Manifest& manifest, const std::vector<bool>& chosen,
                                     const std::string& name, const ExportOptions& options) {
  const Metadata metadata = merged_metadata(manifest, chosen);
  std::vector<safetensors::Header> headers{{.metadata = metadata}};
  std::unordered_map<std::string, const TensorInfo*> originals;
  std::uint64_t total = 0;
  std::uint64_t filled = 0;
  for (const auto& [new_name, original] : name_tensors(manifest, chosen, options.strip_prefix)) {
    const TensorInfo& tensor = *original;
    originals.emplace(new_name, original);
    const std::uint64_t size = byte_size(tensor.dtype, tensor.shape);
    if (options.max_file_size_bytes > 0 && filled > 0 &&
        filled + size > options.max_file_size_bytes) {
      headers.push_back({.metadata = metadata});
      filled = 0;
    }
    headers.back().tensors.push_back({new_name, tensor.dtype, tensor.shape, 0, size});
    filled += size;
    total += size;
  }

  const std::string stem = name.substr(0, name.size() - safetensors::extension.size());
  std::vector<OutputFile> files;
  safetensors::WeightMap weights;
  for (safetensors::Header& header : headers) {
    OutputFile file{.path = headers.size() == 1
                                ? name
                                : text("{}-{:05}-of-{:05}{}", stem, files.size() + 1,
                                       headers.size(), safetensors::extension),
                    .header = safetensors::encode_header(header)};
    file.size_bytes = file.header.size();
    for (const safetensors::Entry& entry : header.tensors) {
      file.tensors.emplace_back(originals.at(entry.name), file.size_bytes);
      file.size_bytes += entry.size_bytes;
      if (headers.size() > 1) weights.emplace(entry.name, file.path);
    }
    files.push_back(std::move(file));
  }
  if (headers.size() > 1) {
    std::string index = safetensors::encode_index(weights, total);
    files.push_back({name + ".index.json", index.size(), nullptr, std::move(index)});
  }
  return files;
}

std::vector<bool> choose_tensors(const Manifest& manifest, Selection& selection) {
  std::vector<bool> chosen;
  for (const TensorInfo& tensor : manifest.tensors) chosen.push_back(selection.takes(tensor.name));
  return chosen;
}

} // namespace

void OutputFile::add_entry(std::string name, std::string start, const TensorInfo* tensor,
                           std::uint64_t alignment) {
  zip::Entry entry{.name = std::move(name), .header_offset = size_bytes};
  entry.size_bytes = entry.stored_bytes =
      start.size() + (tensor != nullptr ? byte_size(tensor->dtype, tensor->shape) : 0);
  entry.data_offset = size_bytes + zip::encode_local_header(entry).size();
  if (entry.data_offset % alignment != 0) {
    const std::uint64_t aligned = round_up(entry.data_offset + 4, alignment);
    entry.padding_bytes = static_cast<std::uint16_t>(aligned - entry.data_offset);
    entry.data_offset = aligned;
  }
  size_bytes = entry.end_offset = entry.data_offset + entry.size_bytes;
  check_limit("the file's size", size_bytes, limits::max_total_bytes);
  if (tensor != nullptr) tensors.emplace_back(tensor, entry.data_offset + start.size());
  entries.push_back(std::move(entry));
  entry_headers.push_back(std::move(start));
}

void OutputFile::end_zip() {
  is_zip = true;
  size_bytes += zip::encode_directory(entries, size_bytes).size();
}

std::vector<std::string_view> stripped_names(std::vector<std::string_view> names,
                                             std::string_view prefix) {
  if (prefix.empty()) return names;
  std::unordered_set<std::string_view> taken;
  bool is_used = false;
  for (std::string_view& name : names) {
    is_used = is_used || name.starts_with(prefix);
    if (name.starts_with(prefix)) state::check_stripped(prefix, name = name.substr(prefix.size()));
    if (!taken.insert(name).second) {
      refuse("without the prefix, two tensors would be named {}", quote(name));
    }
  }
  if (!is_used) refuse("no tensor to write starts with {}", quote(prefix));
  return names;
}

ExportPlan plan_merged(const Manifest& manifest, const std::string& name,
                       const ExportOptions& options) {
  Selection selection(options.only);
  const std::vector<bool> chosen = choose_tensors(manifest, selection);
  selection.check_all_used();
  if (chosen.empty() && std::ranges::none_of(manifest.files, [](const FileInfo& file) {
        return file.path.ends_with(safetensors::extension);
      })) {
    refuse("the checkpoint holds no tensors; load it to a folder to get its files");
  }
  ExportPlan plan;
  warn_of_wrapper(manifest, chosen, options.strip_prefix, plan);
  if (!name.ends_with(numpy::archive_extension)) {
    plan.files = plan_tensors(manifest, chosen, name, options);
    return plan;
  }
  if (options.max_file_size_bytes > 0) refuse("a .npz file cannot be split; use .safetensors");
  plan.files.push_back(plan_npz(
      manifest, name, name_tensors(manifest, chosen, options.strip_prefix), plan.warnings));
  return plan;
}

ExportPlan plan_folder(const Manifest& manifest, const ExportOptions& options,
                       std::string_view loose_name) {
  Selection selection(options.only);
  std::vector<bool> loose = choose_tensors(manifest, selection);
  ExportPlan plan;
  for (const FileInfo& file : manifest.files) {
    // A part of a seal would call the output damaged.
    const bool is_of_seal = file.path.find(text("{}/", format::seal_suffix)) != std::string::npos;
    if ((is_of_seal && !options.only.empty()) || !selection.takes(file.path)) continue;
    plan.files.push_back({file.path, file.size_bytes, &file});
    for (const std::size_t index : file.tensors) loose[index] = false;
  }
  for (const std::string& directory : manifest.directories) {
    if (selection.takes(directory)) plan.directories.push_back(directory);
  }
  selection.check_all_used();
  if (std::ranges::find(loose, true) != loose.end()) {
    warn_of_wrapper(manifest, loose, options.strip_prefix, plan);
    // In a Trainer's checkpoint the weights are saved files and the loose tensors are the
    // optimizer's, which a loader must not take for the model.
    const bool taken = std::ranges::any_of(plan.files, [&](const OutputFile& file) {
      return file.path == loose_name ||
             (loose_name == default_loose_name && store::is_usual_weights_name(file.path));
    });
    const std::string name(taken ? "tensors.safetensors" : loose_name);
    for (OutputFile& file : plan_tensors(manifest, loose, name, options)) {
      plan.files.push_back(std::move(file));
    }
  } else if (!options.strip_prefix.empty() || options.max_file_size_bytes > 0) {
    refuse("saved files come back unchanged; to rename or split their tensors, load them to "
           "FOLDER/model.safetensors");
  }
  return plan;
}

} // namespace dscheckpoint::interop
