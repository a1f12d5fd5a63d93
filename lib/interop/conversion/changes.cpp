#include "interop/conversion/changes.hpp"

#include "base/failure.hpp"
#include "format/floats.hpp"
#include "format/names.hpp"
#include "format/state/edit.hpp"
#include "interop/export/export_plan.hpp"
#include "interop/gguf/gguf.hpp"
#include "interop/safetensors/safetensors.hpp"

namespace dscheckpoint::interop {
namespace {

using TensorsByName = std::unordered_map<std::string_view, const DerivedTensor*>;

TensorsByName by_name(const Derivation& derivation) {
  TensorsByName tensors;
  for (const DerivedTensor& tensor : derivation.tensors) tensors.emplace(tensor.name, &tensor);
  return tensors;
}

bool is_part(const state::Tree::Tensors& named, const DerivedTensor& tensor) {
  const auto found = named.find(tensor.name);
  return found != named.end() && found->second;
}

// A safetensors file names the dtypes of its tensors, and orders them by those.
void renew_header(DerivedFile& file, const TensorsByName& tensors) {
  safetensors::Header header{.metadata = file.metadata};
  std::unordered_map<std::string, std::string> stored_names;
  for (const std::string& name : file.tensors) {
    const DerivedTensor& tensor = *tensors.at(name);
    header.tensors.push_back({std::string(format::key_in_file(name, file.path)), tensor.dtype,
                              tensor.shape, 0, tensor.size_bytes()});
    stored_names.emplace(header.tensors.back().name, name);
  }
  file.data = Region::holding(safetensors::encode_header(header)).data();
  file.stretch.reset();
  file.tensors.clear();
  for (const safetensors::Entry& entry : header.tensors)
    file.tensors.push_back(stored_names.at(entry.name));
}

void strip_values(Derivation& derivation, const std::string& prefix) {
  const std::vector<DerivedTensor> before = derivation.tensors;
  const bool has_tree = state::is_tree(derivation.state);
  // In a tree, the tensor PATH:NAME of a file lies at PATH.NAME.
  std::string dotted = prefix;
  std::string stored = prefix;
  const std::size_t end = prefix.find(safetensors::extension) + safetensors::extension.size();
  if (has_tree && prefix.find(safetensors::extension) != prefix.npos && end < prefix.size()) {
    dotted[end] = '.';
    stored[end] = ':';
  }
  if (has_tree) derivation.state = state::strip_prefix(derivation.state, dotted);
  for (const std::string& each : std::set{dotted, stored}) {
    std::vector<std::string_view> names;
    for (const DerivedTensor& tensor : derivation.tensors) names.push_back(tensor.name);
    if (has_tree && std::ranges::none_of(names, [&](auto name) { return name.starts_with(each); }))
      continue;
    for (std::size_t i = 0; const std::string_view name : stripped_names(names, each)) {
      derivation.tensors[i++].name = std::string(name);
    }
  }
  checkpoint::update_state(derivation, before);
}

class Mean {
public:
  Mean(std::vector<Derivation>& sources, std::span<const double> weights)
      : sources_(sources), weights_(weights) {
    for (const Derivation& source : sources) {
      if (source.metadata.contains(std::string(gguf::types_key)))
        refuse("{} is quantised, and cannot be averaged", name_of(source));
      tensors_.push_back(by_name(source));
    }
  }

  void check_names(checkpoint::PatternSet& only) const {
    for (std::size_t one = 0; one + 1 < sources_.size(); ++one) {
      for (const auto& [has, lacks] :
           {std::pair(one, sources_.size() - 1), std::pair(sources_.size() - 1, one)}) {
        for (const DerivedTensor& tensor : sources_[has].tensors) {
          if (tensors_[lacks].contains(tensor.name) || (!only.empty() && !only.match(tensor.name)))
            continue;
          throw Error(
              Fault{.cause = text("{} has the tensor {}, which {} lacks", name_of(sources_[has]),
                                  quote(tensor.name), name_of(sources_[lacks])),
                    .advice = "Select the tensors that all sources have"});
        }
      }
    }
  }

  // Returns none for a tensor that is taken from the last source.
  std::shared_ptr<const checkpoint::Recipe> recipe_for(const DerivedTensor& last, bool is_part) {
    std::vector<const checkpoint::Recipe*> recipes;
    for (std::size_t i = 0; i < sources_.size(); ++i) {
      const DerivedTensor& own = *tensors_[i].at(last.name);
      if (is_part && last.dtype == DType::u8 && last.shape.size() == 1) return nullptr; // bytes
      if (own.shape != last.shape ||
          (own.dtype != last.dtype && !(is_plain_float(own) && is_plain_float(last)))) {
        refuse("tensor {} is {} {} in {}, but {} {} in {}", quote(last.name), to_string(own.dtype),
               shape_text(own.shape), name_of(sources_[i]), to_string(last.dtype),
               shape_text(last.shape), name_of(sources_.back()));
      }
      recipes.push_back(own.recipe.get());
    }
    const std::string_view type = to_string(last.dtype);
    if (is_part || (!is_plain_float(last) && (type.starts_with('F') || type.starts_with('C')))) {
      throw Error(Fault{.cause = text("tensor {} is {}, and cannot be averaged", quote(last.name),
                                      is_part ? "a part of a sparse or quantised tensor" : type),
                        .advice = "Select the other tensors"});
    }
    if (!is_plain_float(last)) return nullptr;
    std::shared_ptr<const checkpoint::Recipe>& made = made_[recipes]; // tied in all sources
    if (made) return made;
    checkpoint::Recipe terms;
    for (std::size_t i = 0; i < recipes.size(); ++i) {
      if (weights_[i] == 0) continue; // which would turn an infinity into a NaN
      terms.emplace_back(recipes[i]->front()).weight = weights_[i];
    }
    return made = std::make_shared<checkpoint::Recipe>(std::move(terms));
  }

private:
  static bool is_plain_float(const DerivedTensor& tensor) {
    return format::is_float(tensor.dtype) && element_bits(tensor.dtype) >= 16;
  }
  static std::string name_of(const Derivation& source) {
    return to_utf8(source.sets.front()->path());
  }

  const std::vector<Derivation>& sources_;
  std::span<const double> weights_;
  std::vector<TensorsByName> tensors_;
  std::map<std::vector<const checkpoint::Recipe*>, std::shared_ptr<const checkpoint::Recipe>> made_;
};

// What is a view or one object in the last source need not be so in the others.
void detach(Derivation& mean, const Derivation& last) {
  if (!state::is_tree(mean.state)) return;
  std::map<const checkpoint::Recipe*, std::set<const checkpoint::Recipe*>> successors;
  for (std::size_t i = 0; i < last.tensors.size(); ++i) {
    successors[last.tensors[i].recipe.get()].insert(mean.tensors[i].recipe.get());
  }
  const TensorsByName before = by_name(last);
  mean.state = state::follow_tensors(mean.state, [&](std::string_view name) {
    const auto found = before.find(name);
    if (found == before.end()) return state::Fate();
    return state::Fate{.name = std::string(name),
                       .is_computed = true,
                       .is_untied = successors.at(found->second->recipe.get()).size() > 1};
  });
}

} // namespace

void cast(Derivation& derivation, DType dtype) {
  const std::vector<DerivedTensor> before = derivation.tensors;
  const state::Tree::Tensors named = checkpoint::tensors_in_state(derivation.state);
  std::set<std::string_view> changed;
  for (DerivedTensor& tensor : derivation.tensors) {
    if (!format::is_float(tensor.dtype) || tensor.dtype == dtype || is_part(named, tensor))
      continue;
    tensor.dtype = dtype;
    changed.insert(tensor.name);
  }
  const TensorsByName tensors = by_name(derivation);
  for (DerivedFile& file : derivation.files) {
    if (std::ranges::any_of(file.tensors,
                            [&](const std::string& name) { return changed.contains(name); })) {
      renew_header(file, tensors);
    }
  }
  checkpoint::update_state(derivation, before);
}

void add_weight_files(Derivation& derivation) {
  if (auto whole = state::with_weight_files(checkpoint::outline_of(derivation)))
    derivation.state = std::move(*whole);
}

void select_values(Derivation& derivation, const std::vector<std::string>& only,
                   const std::string& prefix) {
  if (only.empty() && prefix.empty()) return;
  add_weight_files(derivation);
  checkpoint::PatternSet patterns(only.empty() ? std::vector<std::string>{"*"} : only);
  checkpoint::keep_only(derivation, patterns);
  if (!only.empty()) checkpoint::check_all_matched(patterns);
  if (!prefix.empty()) strip_values(derivation, prefix);
}

Derivation mean_of(aio::Context& context, std::vector<Derivation> sources,
                   std::span<const double> weights, const std::vector<std::string>& only) {
  checkpoint::PatternSet patterns(only);
  Mean mean(sources, weights);
  mean.check_names(patterns);
  Derivation out = sources.back();
  const state::Tree::Tensors named = checkpoint::tensors_in_state(out.state);
  std::array<std::uint64_t, 2> sizes_bytes{}; // averaged, and taken
  for (DerivedTensor& tensor : out.tensors) {
    if (!patterns.empty() && !patterns.match(tensor.name)) continue;
    const std::shared_ptr<const checkpoint::Recipe> recipe =
        mean.recipe_for(tensor, is_part(named, tensor));
    if (recipe) tensor.recipe = recipe;
    sizes_bytes.at(recipe ? 0 : 1) += tensor.size_bytes();
  }
  detach(out, sources.back());
  if (sizes_bytes[1] > sizes_bytes[0]) {
    context.warn(text("only {} are floating-point tensors, and {} are taken from the last source. "
                      "Quantised weights cannot be averaged",
                      human_size(sizes_bytes[0]), human_size(sizes_bytes[1])));
  }
  for (const Derivation& source : std::span(sources).first(sources.size() - 1)) {
    out.sets.insert(out.sets.end(), source.sets.begin(), source.sets.end());
  }
  return out;
}

} // namespace dscheckpoint::interop
