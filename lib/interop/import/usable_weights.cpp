#include "interop/import/usable_weights.hpp"

#include "base/failure.hpp"
#include "format/state/node.hpp"
#include "interop/check/training_folders.hpp"
#include "interop/gguf/gguf.hpp"

#include <algorithm>
#include <array>
#include <unordered_set>

namespace dscheckpoint::interop {
namespace {

std::optional<json::Value> entry_named(const std::vector<json::Member>& entries,
                                       std::string_view key) {
  const auto found = std::ranges::find(entries, key, &json::Member::key);
  return found == entries.end() ? std::nullopt : std::optional(found->value);
}

// What a state tree says about its tensors.
class TensorRoles {
public:
  explicit TensorRoles(const std::string& source) {
    // Most states have none of these, and are not parsed.
    const auto is_mentioned = [&](const char* word) { return source.find(word) != source.npos; };
    if (std::ranges::none_of(std::array{"param_shapes", "mp_world_size", "model_parallel_size",
                                        R"("kind":"tensor")", "torch.sparse"},
                             is_mentioned)) {
      return;
    }
    const json::Document document(source);
    if (const auto root = state::tree_of(document)) {
      visit(*root, false);
      count_model_parts(state::named_entries_of(*root));
    }
  }

  std::unordered_set<std::string> parameters; // to which DeepSpeed's `param_shapes` gives elements
  std::unordered_set<std::string> parts;      // of sparse tensors and tensor subclasses
  std::uint64_t model_part_count = 1;         // the state is one of so many ranks' parts of a model

private:
  void visit(const json::Value& node, bool is_in_tensor) {
    if (node.type() == json::Type::array) {
      for (const json::Value& item : node.elements()) visit(item, is_in_tensor);
    }
    if (node.type() != json::Type::object) return;
    const std::vector<json::Member> members = node.members();
    const auto has = [&](std::string_view key, std::string_view word) {
      const std::optional<json::Value> value = entry_named(members, key);
      return value && value->type() == json::Type::string && value->string() == word;
    };
    if (const auto name = state::tensor_name_of(node)) {
      if (is_in_tensor) parts.emplace(*name);
      return;
    }
    // A subclass with dense data of its own is a plain tensor to other programs.
    const bool is_composite = (has("kind", "tensor") || has("class", "torch.sparse")) &&
                              !entry_named(state::named_entries_of(node), "data");
    for (const json::Member& member : members) {
      if (member.key == state::union_key &&
          member.value.type() == json::Type::object) { // its keys are the user's
        for (const json::Member& entry : member.value.members()) visit(entry.value, is_in_tensor);
      } else {
        visit(member.value, is_in_tensor || is_composite);
      }
    }
    note_parameters(state::named_entries_of(node));
  }

  void note_parameters(const std::vector<json::Member>& entries) {
    const std::optional<json::Value> shapes = entry_named(entries, "param_shapes");
    const std::optional<json::Value> module = entry_named(entries, "module");
    if (!shapes || !module) return;
    std::unordered_set<std::string_view> keys;
    const bool has_groups = shapes->type() == json::Type::array;
    for (const json::Value& group : has_groups ? shapes->elements() : std::vector{*shapes}) {
      for (const auto& [key, shape] : state::named_entries_of(group)) {
        const std::string lengths = json::Writer().copy(shape).take();
        if (lengths.find("[0]") == lengths.npos) keys.insert(key);
      }
    }
    for (const auto& [key, value] : state::named_entries_of(*module)) {
      const auto name = state::tensor_name_of(value);
      if (name && keys.contains(key)) parameters.emplace(*name);
    }
  }

  // DeepSpeed records the count beside its "module", and Megatron-LM in its "args".
  void count_model_parts(const std::vector<json::Member>& root) {
    const auto count = [&](const std::vector<json::Member>& entries, std::string_view key) {
      const std::optional<json::Value> value = entry_named(entries, key);
      if (value && value->type() == json::Type::whole) {
        model_part_count = std::max(model_part_count, value->whole());
      }
    };
    if (entry_named(root, "module")) count(root, "mp_world_size");
    const std::optional<json::Value> arguments = entry_named(root, "args");
    if (!arguments || !entry_named(root, "checkpoint_version") || !entry_named(root, "model"))
      return;
    count(state::named_entries_of(*arguments), "tensor_model_parallel_size");
    count(state::named_entries_of(*arguments), "pipeline_model_parallel_size");
  }
};

// Finds placeholders among tensors that are added one at a time. Where no `param_shapes` says what
// they stand for, their sign is that most weights and biases have the shape [0].
class PlaceholderSearch {
public:
  explicit PlaceholderSearch(const TensorRoles& roles) : roles_(roles) {}

  void add(const std::string& name, const Shape& shape) {
    const bool is_empty = shape.size() == 1 && shape.front() == 0;
    if (is_empty && roles_.parameters.contains(name)) refuse_tensor(name, zero_3_advice);
    if (!name.ends_with("weight") && !name.ends_with("bias")) return;
    ++weight_count_;
    if (is_empty && ++empty_count_ == 1) first_empty_ = name;
  }

  void finish() const {
    if (empty_count_ < 2 || 2 * empty_count_ <= weight_count_) return;
    refuse_tensor(first_empty_, "Gather the parameters before they are saved, as DeepSpeed's "
                                "save_16bit_model() does, or use the ranks' optimizer files");
  }

private:
  [[noreturn]] static void refuse_tensor(const std::string& name, std::string_view advice) {
    throw Error(Fault{.cause = text("tensor {} has no elements: the weights are placeholders, as "
                                    "DeepSpeed ZeRO-3 leaves them for partitioned parameters",
                                    quote(name)),
                      .advice = std::string(advice)});
  }

  const TensorRoles& roles_;
  std::uint64_t weight_count_ = 0;
  std::uint64_t empty_count_ = 0;
  std::string first_empty_;
};

} // namespace

void refuse_placeholders(const Contents& contents) {
  const auto is_empty = [](const TensorData& tensor) { return tensor.data.size_bytes() == 0; };
  if (std::ranges::none_of(contents.tensors, is_empty)) return;
  const TensorRoles roles(contents.state);
  PlaceholderSearch search(roles);
  for (const TensorData& tensor : contents.tensors) search.add(tensor.name, tensor.shape);
  search.finish();
}

void refuse_unusable_export(const Manifest& manifest, const ExportPlan& plan) {
  std::vector<const TensorInfo*> written;
  bool keeps_metadata = true;
  for (const OutputFile& file : plan.files) {
    // Beside a model's saved weights, nobody takes the other tensors for the model.
    if (file.saved != nullptr && !file.saved->tensors.empty()) return;
    for (const auto& placed : file.tensors) written.push_back(placed.first);
    keeps_metadata = keeps_metadata && !file.is_zip;
  }
  refuse_unusable_tensors(manifest, written, keeps_metadata);
}

void refuse_unusable_tensors(const Manifest& manifest, std::span<const TensorInfo* const> written,
                             bool keeps_metadata) {
  if (written.empty()) return;
  const TensorRoles roles(manifest.state);
  if (roles.model_part_count > 1) {
    throw Error(Fault{.cause = text("it is one of {} model-parallel ranks' parts of a model, and "
                                    "would pass for the whole",
                                    roles.model_part_count),
                      .advice = "Merge the parts with the framework's own tools. To keep them as "
                                "parts, save the files of all ranks into one checkpoint"});
  }
  const bool loses_types =
      !keeps_metadata && manifest.metadata.contains(std::string(gguf::types_key));
  PlaceholderSearch search(roles);
  for (const TensorInfo* info : written) {
    const TensorInfo& tensor = *info;
    search.add(tensor.name, tensor.shape);
    if (roles.parts.contains(tensor.name)) {
      throw Error(Fault{.cause = text("tensor {} is only a part of a sparse or quantised tensor, "
                                      "which such a file cannot describe",
                                      quote(tensor.name)),
                        .advice = "Select the other tensors, or load the state in Python and make "
                                  "that tensor dense"});
    }
    if (loses_types && tensor.dtype == DType::u8) {
      throw Error(Fault{.cause = text("tensor {} is quantised, and this format cannot record its "
                                      "GGUF type",
                                      quote(tensor.name)),
                        .advice = "Write a .safetensors file, or select the other tensors"});
    }
  }
  search.finish();
}

} // namespace dscheckpoint::interop
