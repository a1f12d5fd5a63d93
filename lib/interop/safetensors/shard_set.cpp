#include "interop/safetensors/shard_set.hpp"

#include "base/failure.hpp"

#include <algorithm>
#include <charconv>
#include <set>
#include <unordered_map>

namespace dscheckpoint::interop {
namespace {

std::set<std::string_view> indexed_shards(const safetensors::WeightMap& weights) {
  std::set<std::string_view> shards;
  for (const auto& [tensor, shard] : weights) shards.insert(shard);
  return shards;
}

// A shard's name without the two numbers of its "-00001-of-00002"; empty if it has none.
std::string without_numbers(std::string_view name) {
  constexpr std::string_view digits = "0123456789";
  const std::size_t middle = name.rfind("-of-");
  if (middle == name.npos || middle == 0) return {};
  const std::size_t start = name.find_last_not_of(digits, middle - 1) + 1;
  const std::size_t end = std::min(name.find_first_not_of(digits, middle + 4), name.size());
  if (start == middle || end == middle + 4) return {};
  return text("{}-of-{}", name.substr(0, start), name.substr(end));
}

std::string some_tensors(const std::vector<std::string>& tensors) {
  constexpr std::size_t most_shown = 8;
  std::string names;
  for (std::size_t i = 0; i < std::min(tensors.size(), most_shown); ++i) {
    names += text("{}{}", i == 0 ? "" : ", ", quote(tensors[i]));
  }
  return text("{} ({}{})", counted(tensors.size(), "tensor"), names,
              tensors.size() > most_shown ? ", ..." : "");
}

} // namespace

Surplus find_surplus(const safetensors::WeightMap& weights, const ShardContents& contents) {
  Surplus surplus;
  const std::set<std::string_view> indexed = indexed_shards(weights);
  std::unordered_map<std::string_view, const std::string*> used; // tensor -> shard
  for (const auto& [shard, tensors] : contents) {
    if (!indexed.contains(shard)) continue;
    for (const std::string& tensor : tensors) {
      const auto listed = weights.find(tensor);
      if (listed != weights.end() && listed->second != shard) continue;
      if (used.try_emplace(tensor, &shard).second && listed == weights.end()) {
        surplus.unlisted[shard].push_back(tensor);
      }
    }
  }
  for (const auto& [shard, tensors] : contents) {
    ShardContents copies; // by the shard that has the copy in use
    for (const std::string& tensor : tensors) {
      const auto found = used.find(tensor);
      if (found != used.end() && *found->second != shard) copies[*found->second].push_back(tensor);
    }
    for (auto& [owner, names] : copies) {
      surplus.duplicates.push_back({owner, shard, std::move(names)});
    }
  }
  return surplus;
}

std::vector<std::string> leftover_shards(const safetensors::WeightMap& weights,
                                         const std::vector<std::string>& names) {
  const std::set<std::string_view> indexed = indexed_shards(weights);
  std::set<std::string> patterns;
  for (const std::string_view shard : indexed) patterns.insert(without_numbers(shard));
  patterns.erase("");
  std::vector<std::string> leftovers;
  for (const std::string& name : names) {
    if (!indexed.contains(name) && patterns.contains(without_numbers(name))) {
      leftovers.push_back(name);
    }
  }
  return leftovers;
}

void check_numbered_shards(const std::vector<std::string>& names) {
  std::map<std::pair<std::string, std::uint64_t>, std::vector<std::string_view>> sets;
  for (const std::string& name : names) {
    const std::string pattern = without_numbers(name);
    if (pattern.empty() || !name.ends_with(safetensors::extension)) continue;
    std::uint64_t total = 0;
    std::from_chars(name.data() + name.rfind("-of-") + 4, name.data() + name.size(), total);
    sets[{pattern, total}].push_back(name);
  }
  for (const auto& [set, members] : sets) {
    if (members.size() >= set.second) continue;
    throw Error(Fault{.kind = ErrorKind::incomplete,
                      .cause = text("it has {} of the {} files of the set of {}, and no index",
                                    members.size(), set.second, quote(members.front())),
                      .advice = "Finish the download, or name the one file that you want"});
  }
}

std::string duplicates_text(const Duplicates& duplicates) {
  return text("{} holds a second copy of {} of {}", quote(duplicates.other),
              some_tensors(duplicates.tensors), quote(duplicates.used));
}

std::string unlisted_text(const std::string& shard, const std::vector<std::string>& tensors) {
  return text("{} holds {} that the index does not list", quote(shard), some_tensors(tensors));
}

} // namespace dscheckpoint::interop
