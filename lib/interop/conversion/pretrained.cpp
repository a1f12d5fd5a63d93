#include "interop/conversion/pretrained.hpp"

#include "base/failure.hpp"
#include "checkpoint/derive/computing.hpp"
#include "checkpoint/derive/derived_set.hpp"
#include "format/names.hpp"
#include "format/state/edit.hpp"
#include "interop/check/file_check.hpp"
#include "interop/conversion/changes.hpp"
#include "interop/conversion/zero.hpp"
#include "interop/export/omissions.hpp"
#include "interop/import/usable_weights.hpp"
#include "interop/torch/torch_file.hpp"
#include "store/rival_weights.hpp"

namespace dscheckpoint::interop {
namespace {

bool describes_model(std::string_view name) {
  constexpr std::array globs{
      "config.json",       "*_config.json", "tokenizer*",  "special_tokens_map.json",
      "added_tokens.json", "vocab*",        "merges.txt",  "*.model",
      "*.tiktoken",        "*.spm",         "tekken.json", "normalizer.json",
      "chat_template.*",   "*.py"};
  return !name.starts_with('.') && name.find('/') == name.npos && name != "zero_to_fp32.py" &&
         std::ranges::any_of(globs, [&](const char* glob) { return matches(glob, name); });
}

// The config and the tokenizer in a folder, or among the files of a checkpoint.
std::vector<DerivedFile> description_in(aio::Context& context, const Origin& folder,
                                        const Derivation* checkpoint) {
  std::vector<DerivedFile> files;
  for (const std::string& name : folder.names) {
    const store::Place path = folder.place / from_utf8(name);
    if (!describes_model(name) || source_status(context, path).type != aio::FileType::regular)
      continue;
    files.push_back({{name, Region::holding(read_source_file(context, path)).data()}});
  }
  for (const DerivedFile& file : checkpoint != nullptr && folder.names.empty()
                                     ? std::span(checkpoint->files)
                                     : std::span<const DerivedFile>()) {
    if (!describes_model(file.path) || !file.stretch || !file.tensors.empty()) continue;
    const checkpoint::Term term{DType::u8, {*file.stretch}};
    const DerivedTensor bytes{
        file.path, DType::u8, {term.size_bytes()}, std::make_shared<checkpoint::Recipe>(1, term)};
    check_limit(text("the size of {}", file.path), bytes.size_bytes(), most_small_file_bytes);
    files.push_back(
        {{file.path, Region::holding(checkpoint::compute_whole(context, bytes)).data()}});
  }
  return files;
}

std::string stem_of(std::string_view weights_file) {
  const std::string_view stem = weights_file.substr(0, weights_file.find_first_of(".-"));
  return std::string(stem == "pytorch_model" ? "model" : stem);
}

// Keeps only the tensors of the weights' files, if the checkpoint has such files.
bool take_weight_files(Model& model) {
  Derivation& all = model.derivation;
  std::unordered_map<std::string, std::string> keys; // by the stored name
  for (const DerivedFile& file : all.files) {
    if (file.tensors.empty() || !store::is_usual_weights_name(file.path)) continue;
    if (keys.empty()) model.stem = stem_of(file.path);
    if (stem_of(file.path) != model.stem) continue;
    for (const std::string& name : file.tensors)
      keys.emplace(name, format::key_in_file(name, file.path));
  }
  if (keys.empty()) return false;
  std::erase_if(all.tensors,
                [&](const DerivedTensor& tensor) { return !keys.contains(tensor.name); });
  for (DerivedTensor& tensor : all.tensors) tensor.name = keys.at(tensor.name);
  all.state.clear();
  return true;
}

Model open_model(aio::Context& context, const Origin& origin, const Unknown& unknown) {
  if (const std::optional<std::string> name =
          origin.tag.empty() ? origin.weights_file() : std::nullopt) {
    Model model{derive_from(context, origin.place / *name, unknown), stem_of(*name)};
    model.derivation.files = description_in(context, origin, nullptr);
    return model;
  }
  Model model{derive_consolidated(context, origin, unknown)};
  const bool is_file =
      origin.names.empty() && model.derivation.sets.front()->foreign_contents() != nullptr;
  std::vector<DerivedFile> description = description_in(
      context,
      is_file ? origin_at(context, store::Place(aio::parent_directory(origin.place))) : origin,
      &model.derivation);
  if (!take_weight_files(model)) {
    Origin sealed{origin.place, {}}; // the files that are as the framework wrote them
    for (const DerivedFile& file : model.derivation.files) {
      if (file.sealed) sealed.names.push_back(file.path);
    }
    std::ranges::sort(sealed.names);
    if (std::optional<DeepSpeedTag> tag = DeepSpeedTag::in_state(context, model.derivation, true);
        tag && !sealed.weights_file()) {
      model.derivation = consolidate(std::move(*tag));
    } else if (sealed.weights_file() || sealed.has("latest")) {
      if (!sealed.weights_file()) sealed.tag = latest_tag(context, origin.place);
      model = open_model(context, sealed, unknown);
    }
  }
  model.derivation.files = std::move(description);
  return model;
}

// Returns the dotted name of the dictionary that holds the model, with its dot. It is empty if the
// state is that dictionary.
std::optional<std::string> model_prefix(const json::Value& node, unsigned depth) {
  for (const char* key : {"model", "state_dict", "model_state_dict", "module", "app", "state",
                          "pytorch_model_fsdp.bin", "pytorch_model_fsdp_0/.metadata"}) {
    const std::optional<json::Value> inner = depth < 2 ? state::entry_of(node, key) : std::nullopt;
    if (!inner || state::named_entries_of(*inner).empty()) continue;
    if (const std::optional<std::string> rest = model_prefix(*inner, depth + 1))
      return text("{}.{}", key, *rest);
  }
  const std::vector<json::Member> entries = state::named_entries_of(node);
  const auto is_weight = [](const json::Member& entry) {
    return state::is_tensor_tag(state::tag_of(entry.value)) ||
           entry.key.ends_with("_extra_state") || state::member_of(entry.value, "class");
  };
  return !entries.empty() && std::ranges::all_of(entries, is_weight) ? std::optional("")
                                                                     : std::nullopt;
}

// torch.compile, DistributedDataParallel, FSDP and activation checkpointing add these.
void remove_wrappers(std::vector<DerivedTensor>& tensors) {
  for (DerivedTensor& tensor : tensors) {
    for (const std::string_view part :
         {"_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module."}) {
      for (std::size_t at = 0; (at = tensor.name.find(part)) != std::string::npos;)
        tensor.name.erase(at, part.size());
    }
  }
  constexpr std::string_view module = "module.";
  if (std::ranges::all_of(
          tensors, [&](const DerivedTensor& tensor) { return tensor.name.starts_with(module); })) {
    for (DerivedTensor& tensor : tensors) tensor.name.erase(0, module.size());
  }
}

std::string content_of(const DerivedFile& file) {
  std::string content(file.data.size_bytes(), '\0');
  file.data.read(0, std::as_writable_bytes(std::span(content)));
  return content;
}

// from_pretrained gives the model the config's dtype, whatever its weights have. The rest of the
// text stays as it is, since Python's JSON may hold an Infinity.
std::string with_dtype(std::string config, DType dtype) {
  const std::string_view name =
      torch::names_of(dtype).value().dtype.substr(std::string_view("torch.").size());
  for (const std::string_view key : {R"("dtype")", R"("torch_dtype")"}) {
    for (std::size_t at = config.find(key); at != config.npos; at = config.find(key, at + 1)) {
      const std::size_t start =
          std::min(config.find_first_not_of(": \t\r\n", at + key.size()), config.size());
      for (const std::string_view old :
           {R"("float32")", R"("float16")", R"("bfloat16")", R"("float64")"}) {
        if (config.compare(start, old.size(), old) == 0)
          config.replace(start + 1, old.size() - 2, name);
      }
    }
  }
  return config;
}

// A config that ties the output layer to the embeddings needs only the latter. Other tied weights
// are written under each of their names, which every loader accepts.
void leave_out_tied_head(Derivation& model, const json::Value& config) {
  const std::optional<json::Value> is_tied = state::member_of(config, "tie_word_embeddings");
  const auto head = std::ranges::find(model.tensors, "lm_head.weight", &DerivedTensor::name);
  if (!is_tied || is_tied->type() != json::Type::boolean || !is_tied->boolean() ||
      head == model.tensors.end())
    return;
  if (std::ranges::count(model.tensors, head->recipe, &DerivedTensor::recipe) > 1)
    model.tensors.erase(head);
}

void add_description(aio::Context& context, Derivation& model, const aio::Path& typed) {
  const Origin folder = origin_at(context, store::locate(context, typed));
  std::optional<Derivation> checkpoint;
  if (folder.names.empty()) {
    const std::optional<aio::FileStatus> status = find_source(context, folder.place);
    if (!status || status->type != aio::FileType::directory) {
      refuse("{} is no folder. The config and the tokenizer come from a folder, and are not "
             "downloaded",
             to_utf8(typed));
    }
    if (starts_like_manifest(context, folder.place))
      checkpoint = derive_from(context, folder.place, Unknown::refused);
  }
  std::vector<DerivedFile> files =
      description_in(context, folder, checkpoint ? &*checkpoint : nullptr);
  if (files.empty()) refuse("{} has neither a config.json nor a tokenizer", to_utf8(typed));
  // The files of two tokenizers must not mix.
  const auto is_tokenizers = [](const DerivedFile& file) {
    return file.path.starts_with("tokenizer") ||
           (!file.path.ends_with("config.json") && !file.path.ends_with(".py"));
  };
  const bool has_tokenizer = std::ranges::any_of(files, is_tokenizers);
  for (DerivedFile& own : model.files) {
    const bool is_replaced = (has_tokenizer && is_tokenizers(own)) ||
                             std::ranges::count(files, own.path, &FileData::path) > 0;
    if (!is_replaced) files.push_back(std::move(own));
  }
  model.files = std::move(files);
}

} // namespace

Model find_model(aio::Context& context, const Origin& origin, const ConvertOptions& options,
                 const Unknown& unknown) {
  Model model = open_model(context, origin, unknown);
  Derivation& all = model.derivation;
  std::vector<DerivedFile> description = std::exchange(all.files, {});
  const Manifest whole = checkpoint::outline_of(all);
  select_values(all, options.output.only, {});
  std::optional<std::string> prefix = options.output.strip_prefix;
  if (prefix->empty() && state::is_tree(all.state)) {
    const state::Tree tree(all.state);
    prefix = model_prefix(tree.root(), 0);
    if (!prefix) {
      std::set<std::string> keys;
      for (const json::Member& entry : state::named_entries_of(tree.root()))
        keys.emplace(entry.key);
      throw Error(Fault{
          .cause = text("it is not clear which part of the state is the model. The state has {}",
                        keys.empty() ? "no keys" : listed(keys)),
          .path = to_utf8(origin.place),
          .advice = "Give the start of the names of the model's tensors as the prefix to strip, "
                    "such as 'ema.'"});
    }
  }
  std::erase_if(all.tensors,
                [&](const DerivedTensor& tensor) { return !tensor.name.starts_with(*prefix); });
  if (all.tensors.empty()) refuse("no tensor to write starts with {}", quote(*prefix));
  std::set<std::string_view> chosen;
  for (const DerivedTensor& tensor : all.tensors) chosen.insert(tensor.name);
  std::vector<const TensorInfo*> written;
  for (const TensorInfo& tensor : whole.tensors) {
    if (chosen.contains(tensor.name)) written.push_back(&tensor);
  }
  refuse_unusable_tensors(whole, written, false);
  for (DerivedTensor& tensor : all.tensors)
    state::check_stripped(*prefix, tensor.name.erase(0, prefix->size()));
  remove_wrappers(all.tensors);
  all.state.clear();
  all.directories.clear();
  all.metadata = {{"format", "pt"}};
  all.files = std::move(description);
  return model;
}

Export plan_pretrained(aio::Context& context, Model model, const ConvertOptions& options) {
  constexpr std::uint64_t usual_file_bytes = 5'000'000'000;
  Derivation& all = model.derivation;
  if (!options.config_from.empty()) add_description(context, all, options.config_from);
  const bool is_adapter = model.stem == "adapter_model";
  std::erase_if(all.files, [&](const DerivedFile& file) {
    return file.path == (is_adapter ? "config.json" : "adapter_config.json");
  });
  if (is_adapter && !options.config_from.empty()) {
    context.warn("the source holds only a PEFT adapter, so the result needs its base model too");
  }
  const std::string config_name = is_adapter ? "adapter_config.json" : "config.json";
  const auto config = std::ranges::find(all.files, config_name, &FileData::path);
  if (config == all.files.end()) {
    throw Error(
        Fault{.cause = text("there is no {}, which from_pretrained needs", config_name),
              .advice = "Name the folder of the model that was trained, with --config-from"});
  }
  for (const DerivedTensor& tensor : all.tensors) {
    if (is_adapter || tensor.name.find(".lora_A.") == std::string::npos) continue;
    refuse("tensor {} belongs to a PEFT adapter inside the model, and from_pretrained would not "
           "load such a state. Write it as a .safetensors file, and load that into the PEFT model",
           quote(tensor.name));
  }
  // from_pretrained cannot parse a config that starts with a byte order mark.
  const std::string content(without_byte_order_mark(content_of(*config)));
  const json::Document document =
      parsing(config_name,
              options.config_from.empty() ? "Mend that file in the source"
                                          : "Mend that file in the folder of the config",
              [&] { return read_python_json(Region::holding(content)); });
  leave_out_tied_head(all, document.root());
  const bool is_cast = options.dtype && !is_adapter;
  config->data = Region::holding(is_cast ? with_dtype(content, *options.dtype) : content).data();

  Export out{checkpoint::derived_set(context, std::move(all))};
  const Manifest& manifest = out.source->manifest();
  // PEFT reads an adapter only from a single file.
  const std::uint64_t file_bytes = options.output.max_file_size_bytes;
  if (is_adapter && file_bytes > 0) refuse("an adapter cannot be split over files");
  out.plan = plan_merged(
      manifest, model.stem + ".safetensors",
      {.max_file_size_bytes = file_bytes > 0 || is_adapter ? file_bytes : usual_file_bytes});
  for (const FileInfo& file : manifest.files)
    out.plan.files.push_back({file.path, file.size_bytes, &file});
  out.is_folder = true;
  return out;
}

} // namespace dscheckpoint::interop
