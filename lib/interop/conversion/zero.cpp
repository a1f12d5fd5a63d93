#include "interop/conversion/zero.hpp"

#include "base/failure.hpp"
#include "base/numbers.hpp"
#include "format/floats.hpp"
#include "format/state/writer.hpp"
#include "interop/check/training_folders.hpp"

namespace dscheckpoint::interop {
namespace {

using checkpoint::Recipe;
using checkpoint::Term;
using TagFile = DeepSpeedTag::File;

[[noreturn]] void refuse_layout(std::string_view what, std::string_view sign) {
  throw Error(Fault{
      .cause = text("it was saved with {}, as {} shows, and only data parallelism is served", what,
                    sign),
      .advice = "Use DeepSpeed's ds_to_universal.py, or the tools of the training framework"});
}

std::optional<json::Value> present(const json::Value& node, std::string_view key) {
  const std::optional<json::Value> found = state::entry_of(node, key);
  return found && found->type() != json::Type::null ? found : std::nullopt;
}

json::Value needed(const json::Value& node, std::string_view key) {
  const std::optional<json::Value> found = present(node, key);
  if (!found) refuse("it lacks DeepSpeed's entry {}", quote(key));
  return *found;
}

// Old releases have one value where newer ones have a list with one for each parameter group.
std::vector<json::Value> as_groups(const json::Value& node) {
  const bool is_list = node.type() == json::Type::array || state::tag_of(node) == "tuple";
  return is_list ? state::items_of(node) : std::vector{node};
}

const DerivedTensor& tensor_at(const TagFile& file, const json::Value& node) {
  const std::optional<std::string_view> name = state::tensor_name_of(node);
  const auto found = name ? file.holder->tensors.find(*name) : file.holder->tensors.end();
  if (found == file.holder->tensors.end()) refuse("its weights are not plain tensors");
  return *found->second;
}

void append(Term& whole, const Term& part) {
  if (part.size_bytes() == 0) return;
  if (!whole.stretches.empty() && whole.dtype != part.dtype)
    refuse("the partitions of a tensor differ in dtype");
  whole.dtype = part.dtype;
  whole.stretches.insert(whole.stretches.end(), part.stretches.begin(), part.stretches.end());
}

std::uint64_t element_count(const Term& term) {
  return term.size_bytes() * 8 / element_bits(term.dtype);
}

Term elements(const Term& term, std::uint64_t first, std::uint64_t count) {
  const std::uint64_t have = element_count(term);
  if (!fits(first, count, have)) {
    refuse("its partitions hold {} elements where the model needs more. The optimizer's state may "
           "have been offloaded to NVMe, which is not served",
           have);
  }
  return term.part(byte_size(term.dtype, {first}), byte_size(term.dtype, {count}));
}

struct Parameter {
  std::string_view name;
  Shape shape;
  std::uint64_t count;
};

std::vector<Parameter> parameters_in(const json::Value& shapes) {
  std::vector<Parameter> parameters;
  for (const auto& [name, size] : state::named_entries_of(shapes)) {
    Shape shape;
    for (const json::Value& length : state::items_of(size)) shape.push_back(length.whole());
    parameters.push_back({name, shape, byte_size(DType::u8, shape)});
  }
  return parameters;
}

class Consolidation {
public:
  Consolidation(DeepSpeedTag tag, bool excludes_frozen)
      : tag_(std::move(tag)), excludes_frozen_(excludes_frozen), model_(open_model()) {}

  Derivation run() {
    const auto is_optimizers = [](const std::string& name) {
      return name.ends_with("_optim_states.pt");
    };
    if (std::ranges::any_of(tag_.names(), is_optimizers)) {
      add_partitioned(
          static_cast<std::uint64_t>(std::ranges::count_if(tag_.names(), is_optimizers)));
    } else if (is_stage_3_) {
      fail(ErrorKind::incomplete,
           "it lacks the files *_optim_states.pt, in which ZeRO-3 keeps the weights");
    } else {
      add_unpartitioned();
    }
    state::Writer tree;
    tree.begin_node(state::tree_key).begin_items("ordered_dict");
    for (const auto& [name, other] : entries_) {
      tree.string(name);
      other ? tree.copy(*other) : tree.text_node("tensor", name);
    }
    out_.state = tree.end_items().end_node().take();
    out_.sets = tag_.sets();
    return std::move(out_);
  }

private:
  [[nodiscard]] std::optional<std::string> name_ending(const std::string& ending) const {
    for (const char* start : {"", "bf16_", "fp16_"}) {
      if (names_.contains(start + ending)) return start + ending;
    }
    return std::nullopt;
  }

  TagFile open_of_rank(std::uint64_t rank, std::string_view kind) {
    const std::string ending = text("zero_pp_rank_{}_mp_rank_00_{}_states.pt", rank, kind);
    const std::optional<std::string> name = name_ending(ending);
    if (!name) fail(ErrorKind::incomplete, text("it lacks {}", ending));
    return tag_.open(*name);
  }

  TagFile open_model() {
    for (const std::string& name : tag_.names()) {
      if (name.find("expert") != name.npos || name.find("expp_") != name.npos)
        refuse_layout("expert parallelism", name);
      if (name.starts_with("layer_")) refuse_layout("pipeline parallelism", name);
    }
    for (const std::string& name : tag_.names()) {
      if (name.find("mp_rank_00_") == name.npos)
        refuse_layout("tensor or pipeline parallelism", name);
    }
    const std::string whole = "mp_rank_00_model_states.pt";
    TagFile model = is_stage_3_ ? open_of_rank(0, "model") : tag_.open(whole);
    const std::optional<json::Value> parts = present(model.root, "mp_world_size");
    if (parts && parts->whole() > 1) refuse_layout("tensor parallelism", "its mp_world_size");
    for (const char* key : {"ds_autoep_layers", "autoep_layers"}) {
      const std::optional<json::Value> layers = present(model.root, key);
      if (layers && !state::items_of(*layers).empty())
        refuse_layout("expert parallelism", text("its {}", key));
    }
    return model;
  }

  // Widens it to fp32. A name that is there already keeps its place.
  void put(std::string_view name, DerivedTensor tensor) {
    tensor.name = name;
    if (format::is_float(tensor.dtype) && element_bits(tensor.dtype) < 32)
      tensor.dtype = DType::f32;
    const auto [index, is_new] = indexes_.try_emplace(tensor.name, out_.tensors.size());
    if (is_new) entries_.emplace_back(tensor.name, std::nullopt);
    (is_new ? out_.tensors.emplace_back() : out_.tensors[index->second]) = std::move(tensor);
  }

  static DerivedTensor made_of(const Parameter& parameter, Term term) {
    const DType dtype = term.stretches.empty() ? DType::f32 : term.dtype;
    term.dtype = dtype;
    return {{}, dtype, parameter.shape, std::make_shared<Recipe>(1, std::move(term))};
  }

  // Adds what the module's own state has and the result lacks. `masters` replaces weights by their
  // identity, so that tied weights stay tied.
  void add_rest_of_module(const std::map<const Recipe*, DerivedTensor>& masters) {
    for (const auto& [name, node] : state::named_entries_of(needed(model_.root, "module"))) {
      if (indexes_.contains(std::string(name))) continue;
      if (state::tensor_name_of(node)) {
        const DerivedTensor& tensor = tensor_at(model_, node);
        const auto master = masters.find(tensor.recipe.get());
        put(name, master == masters.end() ? tensor : master->second);
        continue;
      }
      entries_.emplace_back(name, node); // such as a module's extra state
      for (const auto& [inner, is_part] : model_.holder->tree.tensors_in(node)) {
        const auto found = model_.holder->tensors.find(inner);
        if (found != model_.holder->tensors.end()) out_.tensors.push_back(*found->second);
      }
    }
  }

  // Without ZeRO, the optimizer has fp32 copies of 16-bit weights. Only the adapter saves their
  // names.
  void add_unpartitioned() {
    if (excludes_frozen_)
      refuse("without ZeRO, pass exclude_frozen_parameters to save_checkpoint()");
    const std::optional<json::Value> shapes = present(model_.root, "param_shapes");
    const std::optional<json::Value> optimizer = present(model_.root, "optimizer");
    if (shapes && !optimizer)
      fail(ErrorKind::incomplete,
           "it lacks the files *_optim_states.pt, which hold the fp32 weights");
    std::optional<json::Value> groups =
        optimizer ? present(*optimizer, "fp32_groups_flat") : std::nullopt;
    if (optimizer && !groups) groups = present(*optimizer, "fp32_groups");
    if (!shapes || !groups) return add_rest_of_module({});
    std::map<std::string_view, json::Value> module;
    for (const auto& [name, node] : state::named_entries_of(needed(model_.root, "module")))
      module.emplace(name, node);
    std::map<const Recipe*, DerivedTensor> masters;
    const std::vector<json::Value> copies = as_groups(*groups);
    for (std::size_t group = 0; const json::Value& names : as_groups(*shapes)) {
      Term flat;
      for (const json::Value& node :
           group < copies.size() ? as_groups(copies[group++]) : std::vector<json::Value>()) {
        append(flat, tensor_at(model_, node).recipe->front());
      }
      for (std::uint64_t first = 0; const Parameter& parameter : parameters_in(names)) {
        const Term own =
            elements(flat, std::exchange(first, first + parameter.count), parameter.count);
        const auto node = module.find(parameter.name);
        if (node != module.end())
          masters[tensor_at(model_, node->second).recipe.get()] = made_of(parameter, own);
      }
    }
    add_rest_of_module(masters);
  }

  void add_partitioned(std::uint64_t file_count) {
    const std::vector<std::vector<Term>> groups = read_partitions(file_count);
    std::set<std::string_view> buffers;
    for (const json::Value& name : state::items_of(needed(model_.root, "buffer_names")))
      buffers.insert(name.string());
    for (const auto& [name, node] : state::named_entries_of(needed(model_.root, "module"))) {
      if (!buffers.contains(name)) continue;
      DerivedTensor buffer = tensor_at(model_, node);
      if (buffer.dtype == DType::f64) buffer.dtype = DType::f32;
      put(name, std::move(buffer));
    }
    if (!excludes_frozen_) add_frozen(groups.size());
    is_stage_3_ ? add_interleaved(groups) : add_consecutive(groups);
    add_tied();
    // At stage 1, DeepSpeed does not list the frozen weights.
    if (!is_stage_3_ && !excludes_frozen_) add_rest_of_module({});
  }

  // Returns each rank's partitions of the parameter groups.
  std::vector<std::vector<Term>> read_partitions(std::uint64_t file_count) {
    std::vector<std::vector<Term>> ranks;
    for (std::uint64_t rank = 0, count = 1; rank < count; ++rank) {
      const TagFile file = open_of_rank(rank, "optim");
      const json::Value own = needed(file.root, "optimizer_state_dict");
      if (rank == 0) {
        for (const json::Value& each : as_groups(needed(own, "partition_count")))
          count = std::max(count, each.whole());
        if (count < file_count) {
          refuse("it has {} optimizer files for {} partitions. Either MiCS saved it, which is not "
                 "served, or some are left from an earlier save",
                 file_count, count);
        }
        if (const auto paddings = present(own, "param_alignment_paddings"))
          read_paddings(*paddings);
      }
      std::vector<Term>& groups = ranks.emplace_back();
      for (const json::Value& node : as_groups(
               needed(own, is_stage_3_ ? "fp32_flat_groups" : "single_partition_of_fp32_groups"))) {
        groups.push_back(tensor_at(file, node).recipe->front());
      }
      if (groups.size() != ranks.front().size())
        refuse("rank {} has other parameter groups than rank 0", rank);
    }
    return ranks;
  }

  void read_paddings(const json::Value& groups) {
    for (const json::Value& group : state::items_of(groups)) {
      for (const json::Value& count : state::items_of(group)) paddings_.push_back(count.whole());
    }
  }

  void add_frozen(std::size_t rank_count) {
    const std::optional<json::Value> shapes = present(model_.root, "frozen_param_shapes");
    const std::vector<Parameter> frozen =
        shapes ? parameters_in(*shapes) : std::vector<Parameter>();
    std::map<std::string_view, Term> wholes;
    for (const Parameter& parameter : frozen) wholes[parameter.name];
    for (std::size_t rank = 0; !frozen.empty() && rank < (is_stage_3_ ? rank_count : 1); ++rank) {
      const TagFile file = rank == 0 ? model_ : open_of_rank(rank, "model");
      const std::optional<json::Value> fragments = present(file.root, "frozen_param_fragments");
      for (const auto& [name, node] :
           fragments ? state::named_entries_of(*fragments) : std::vector<json::Member>()) {
        const auto whole = wholes.find(name);
        if (whole != wholes.end()) append(whole->second, tensor_at(file, node).recipe->front());
      }
    }
    for (const Parameter& parameter : frozen) {
      const Term own = about_tensor(
          parameter.name, [&] { return elements(wholes[parameter.name], 0, parameter.count); });
      put(parameter.name, made_of(parameter, own));
    }
  }

  [[noreturn]] static void refuse_surplus(std::uint64_t used, std::uint64_t have) {
    refuse("its partitions hold {} elements, but the model has {}, so its files do not belong "
           "together",
           have, used);
  }

  // At stages 1 and 2, each group is one flat tensor, which is cut into a partition for each rank.
  void add_consecutive(const std::vector<std::vector<Term>>& ranks) {
    const std::vector<json::Value> groups = as_groups(needed(model_.root, "param_shapes"));
    if (groups.size() != ranks.front().size())
      refuse("its model and its optimizer have different parameter groups");
    std::size_t number = 0;
    for (std::size_t group = 0; group < groups.size(); ++group) {
      Term flat;
      for (const std::vector<Term>& rank : ranks) append(flat, rank[group]);
      std::uint64_t first = 0;
      for (const Parameter& parameter : parameters_in(groups[group])) {
        put(parameter.name, made_of(parameter, elements(flat, first, parameter.count)));
        first += parameter.count + (number < paddings_.size() ? paddings_[number] : 0);
        ++number;
      }
      const std::uint64_t alignment = 2 * ranks.size();
      if (round_up(first, alignment) != round_up(element_count(flat), alignment))
        refuse_surplus(first, element_count(flat));
    }
  }

  // At stage 3, each parameter is padded and cut by itself, and each rank has its parts in a row.
  void add_interleaved(const std::vector<std::vector<Term>>& ranks) {
    std::vector<Term> rows(ranks.size());
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      for (const Term& group : ranks[rank]) append(rows[rank], group);
    }
    std::uint64_t first = 0;
    for (const json::Value& group : as_groups(needed(model_.root, "param_shapes"))) {
      for (const Parameter& parameter : parameters_in(group)) {
        const std::uint64_t share = divide_up(parameter.count, rows.size());
        Term padded;
        for (const Term& row : rows) append(padded, elements(row, first, share));
        put(parameter.name, made_of(parameter, elements(padded, 0, parameter.count)));
        first += share;
      }
    }
    for (const Term& row : rows) {
      if (element_count(row) != first)
        refuse_surplus(first * rows.size(), element_count(row) * rows.size());
    }
  }

  void add_tied() {
    const std::optional<json::Value> tied = present(model_.root, "shared_params");
    for (const auto& [name, holder] :
         tied ? state::named_entries_of(*tied) : std::vector<json::Member>()) {
      const auto found = indexes_.find(std::string(holder.string()));
      if (found != indexes_.end()) put(name, out_.tensors[found->second]);
    }
  }

  DeepSpeedTag tag_;
  bool excludes_frozen_;
  std::set<std::string> names_{tag_.names().begin(), tag_.names().end()};
  bool is_stage_3_ = !names_.contains("mp_rank_00_model_states.pt");
  TagFile model_;                       // rank 0's
  std::vector<std::uint64_t> paddings_; // the elements after each parameter, if there are any
  Derivation out_;
  std::unordered_map<std::string, std::size_t> indexes_; // in `out_.tensors`
  std::vector<std::pair<std::string, std::optional<json::Value>>>
      entries_; // none: the tensor of that name
};

} // namespace

Derivation consolidate(DeepSpeedTag tag, bool excludes_frozen) {
  const store::Place place = tag.place();
  return amending([&] { return Consolidation(std::move(tag), excludes_frozen).run(); },
                  [&](Fault& fault) {
                    if (!fault.path.empty()) return;
                    fault.operation = "consolidate";
                    fault.path = to_utf8(place);
                  });
}

Derivation derive_consolidated(aio::Context& context, const Origin& origin,
                               const Unknown& unknown) {
  const Origin chosen = origin.tag.empty() ? origin : origin_at(context, origin.chosen());
  if (is_deepspeed_folder(chosen.names))
    return consolidate(DeepSpeedTag::in_folder(context, chosen));
  Derivation derivation = derive_from(context, chosen.place, unknown);
  std::optional<DeepSpeedTag> tag = DeepSpeedTag::in_state(context, derivation, false);
  return tag ? consolidate(std::move(*tag)) : derivation;
}

} // namespace dscheckpoint::interop
