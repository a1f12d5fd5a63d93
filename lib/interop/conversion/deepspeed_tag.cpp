#include "interop/conversion/deepspeed_tag.hpp"

#include "base/failure.hpp"
#include "interop/check/training_folders.hpp"

namespace dscheckpoint::interop {

constexpr std::string_view tag_file_ending = "_states.pt";

DeepSpeedTag::Holder::Holder(Derivation own) : derivation(std::move(own)), tree(derivation.state) {
  for (const DerivedTensor& tensor : derivation.tensors) tensors.emplace(tensor.name, &tensor);
}

DeepSpeedTag DeepSpeedTag::in_folder(aio::Context& context, const Origin& folder) {
  DeepSpeedTag tag(context, folder.place);
  std::ranges::copy_if(folder.names, std::back_inserter(tag.names_), [](const std::string& name) {
    return name.ends_with(tag_file_ending) && !name.starts_with('.');
  });
  return tag;
}

std::optional<DeepSpeedTag> DeepSpeedTag::in_state(aio::Context& context,
                                                   const Derivation& derivation, bool is_nested) {
  if (derivation.state.find("model_states.pt") == std::string::npos ||
      !state::is_tree(derivation.state)) {
    return std::nullopt;
  }
  const auto holder = std::make_shared<const Holder>(derivation);
  if (!is_nested && !state::entry_of(holder->tree.root(), "writers")) return std::nullopt;
  DeepSpeedTag tag(context, derivation.sets.front()->path());
  for (const auto& [path, node] : state::named_entries_of(holder->tree.root())) {
    const std::size_t start = path.rfind('/') + 1;
    if (!path.ends_with(tag_file_ending) || (start > 0) != is_nested) continue;
    tag.in_state_.emplace(tag.names_.emplace_back(path.substr(start)),
                          File{holder, state::without_lone_rank(node)});
  }
  tag.sets_ = derivation.sets;
  return tag.names_.empty() ? std::nullopt : std::optional(std::move(tag));
}

DeepSpeedTag::File DeepSpeedTag::open(const std::string& name) {
  if (!in_state_.empty()) return in_state_.at(name);
  Unknown unknown = Unknown::inspected;
  unknown.is_quiet = true; // DeepSpeed's own classes hold no weights
  const auto holder =
      std::make_shared<const Holder>(derive_from(*context_, place_ / from_utf8(name), unknown));
  sets_.push_back(holder->derivation.sets.front());
  return {holder, holder->tree.root()};
}

DeepSpeedTag open_tag(aio::Context& context, const Origin& origin) {
  if (is_deepspeed_folder(origin.names)) return DeepSpeedTag::in_folder(context, origin);
  std::optional<DeepSpeedTag> tag =
      DeepSpeedTag::in_state(context, derive_from(context, origin.place, Unknown::opaque), false);
  if (!tag) refuse("{} was not saved by DeepSpeed", to_utf8(origin.place));
  return std::move(*tag);
}

} // namespace dscheckpoint::interop
