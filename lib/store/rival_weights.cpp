#include "store/rival_weights.hpp"

#include "aio/paths.hpp"
#include "base/failure.hpp"
#include "format/sealed.hpp"

#include <algorithm>
#include <array>
#include <tuple>

namespace dscheckpoint::store {
namespace {

// The stems under which each kind of model is looked for, in the two formats.
struct UsualStems {
  std::string_view safetensors;
  std::string_view torch;
};
constexpr std::array usual_stems{UsualStems{"model", "pytorch_model"},
                                 UsualStems{"adapter_model", "adapter_model"},
                                 UsualStems{"diffusion_pytorch_model", "diffusion_pytorch_model"}};
// A salvage writes this in place of the weights, whatever they were called.
constexpr std::string_view salvaged_stem = "salvaged";

// Files with an equal WeightsName are forms, or parts of forms, of the same weights.
struct WeightsName {
  std::string stem;    // the one for safetensors
  std::string variant; // such as "fp16"; a loader is told which one to take

  bool operator<(const WeightsName& other) const {
    return std::tie(stem, variant) < std::tie(other.stem, other.variant);
  }
};

bool remove_suffix(std::string& name, std::string_view suffix) {
  if (!name.ends_with(suffix)) return false;
  name.resize(name.size() - suffix.size());
  return true;
}

// Removes "-00001-of-00002", which stands before the variant or after it.
void remove_shard_number(std::string& stem) {
  constexpr std::string_view digits = "0123456789";
  const std::size_t of = stem.rfind("-of-");
  if (of == stem.npos || of == 0) return;
  const std::size_t dash = stem.find_last_not_of(digits, of - 1);
  const std::size_t end = std::min(stem.find_first_not_of(digits, of + 4), stem.size());
  if (dash == stem.npos || stem[dash] != '-' || dash + 1 == of || end == of + 4) return;
  stem.erase(dash, end - dash);
}

bool is_usual_stem(std::string_view stem) {
  return std::ranges::find(usual_stems, stem, &UsualStems::safetensors) != usual_stems.end();
}

// Takes STEM[.VARIANT].EXT, its numbered shards, and STEM.EXT.index[.VARIANT].json.
std::optional<WeightsName> parse_weights_name(std::string name) {
  std::string variant;
  if (remove_suffix(name, ".json")) {
    constexpr std::string_view index = ".index";
    const std::size_t at = name.rfind(index);
    if (at == name.npos) return std::nullopt;
    variant = name.substr(at + index.size());
    name.resize(at);
  }
  const bool is_torch = remove_suffix(name, ".bin");
  if (!is_torch && !remove_suffix(name, ".safetensors")) return std::nullopt;
  remove_shard_number(name);
  const std::string first = name.substr(0, name.find('.'));
  for (const UsualStems& stems : usual_stems) {
    if (first != (is_torch ? stems.torch : stems.safetensors)) continue;
    return WeightsName{std::string(stems.safetensors), name.substr(first.size()) + variant};
  }
  return is_torch ? std::nullopt : std::optional(WeightsName{name, variant});
}

// The written files of one folder, with one example for each WeightsName.
using WrittenWeights = std::map<WeightsName, std::string>;

const std::string* rival_of(const WrittenWeights& written, const WeightsName& found,
                            bool has_old_adapter_config) {
  auto match = written.find(found);
  if (match == written.end() && is_usual_stem(found.stem)) {
    match = written.find({std::string(salvaged_stem), ""});
  }
  // transformers applies an adapter that it finds beside a whole model.
  if (match == written.end() && found.stem == "adapter_model" && has_old_adapter_config) {
    match = written.find({"model", ""});
  }
  return match == written.end() ? nullptr : &match->second;
}

} // namespace

bool is_usual_weights_name(std::string_view name) {
  const std::optional<WeightsName> parsed = parse_weights_name(std::string(name));
  return parsed && is_usual_stem(parsed->stem);
}

bool is_weights_index(std::string_view name) {
  return name.ends_with(".json") && parse_weights_name(std::string(name));
}

void check_no_rival_weights(aio::Context& context, const aio::Path& folder,
                            const std::set<std::string>& written, std::string_view operation,
                            const std::function<bool(const std::string& path)>& is_harmless) {
  std::map<std::string, WrittenWeights> by_prefix;
  for (const std::string& path : written) {
    const std::size_t start = path.rfind('/') + 1;
    if (const auto name = parse_weights_name(path.substr(start))) {
      by_prefix[path.substr(0, start)].emplace(*name, path);
    }
  }
  for (const auto& [prefix, weights] : by_prefix) {
    const Place place = prefix.empty()
                            ? Place(folder)
                            : Place(folder) / from_utf8(prefix.substr(0, prefix.size() - 1));
    const std::unique_ptr<Store> objects = open(context, place);
    const Presence presence = objects->presence();
    if (presence != Presence::present && presence != Presence::linked) continue;
    const std::vector<std::string> names = objects->list();
    const std::string adapter_config = "adapter_config.json";
    const bool has_old_adapter_config = std::ranges::binary_search(names, adapter_config) &&
                                        !written.contains(prefix + adapter_config);
    for (const std::string& name : names) {
      const std::optional<WeightsName> found = parse_weights_name(name);
      const std::string* ours = found ? rival_of(weights, *found, has_old_adapter_config) : nullptr;
      if (ours == nullptr || written.contains(prefix + name) ||
          (is_harmless && is_harmless(prefix + name)))
        continue;
      throw Error(
          Fault{.kind = ErrorKind::exists,
                .cause = text("it exists, and a loader could take it in place of {}", quote(*ours)),
                .operation = std::string(operation),
                .path = to_utf8(place / from_utf8(name)),
                .advice = "Choose another path, or move the old weights away"});
    }
  }
}

void check_no_rivals(aio::Context& context, const Place& directory, const Manifest& manifest,
                     const std::optional<Stored>& replaced) {
  if (format::is_in_place(manifest)) return;
  const auto leaving =
      replaced ? format::sealed_paths(replaced->manifest) : std::set<std::string>();
  check_no_rival_weights(context, directory, format::sealed_paths(manifest), "save",
                         [&](const std::string& path) { return leaving.contains(path); });
}

} // namespace dscheckpoint::store
