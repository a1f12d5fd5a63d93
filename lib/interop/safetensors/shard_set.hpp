// Where the shards of a set hold more than its index says. No I/O.
#pragma once

#include "interop/safetensors/safetensors.hpp"

namespace dscheckpoint::interop {

using ShardContents = std::map<std::string, std::vector<std::string>>; // shard -> its tensors

// Tensors that two shards both hold.
struct Duplicates {
  std::string used; // the shard that the index gives them, or else the first that has them
  std::string other;
  std::vector<std::string> tensors;
};

struct Surplus {
  std::vector<Duplicates> duplicates;
  ShardContents unlisted; // the tensors that the index does not mention
};

// `contents` may include leftover shards. A tensor that is missing from the shard that the index
// gives it is left for the caller to report.
Surplus find_surplus(const safetensors::WeightMap& weights, const ShardContents& contents);

// Of the file `names`, those that are numbered as the index's shards are, but that it does not
// name: model-00003-of-00003.safetensors beside model-00002-of-00002.safetensors.
std::vector<std::string> leftover_shards(const safetensors::WeightMap& weights,
                                         const std::vector<std::string>& names);

// Throws ErrorKind::incomplete if the file `names` include some of a numbered set of safetensors
// files, as an interrupted download leaves them, but fewer than the count in their names.
void check_numbered_shards(const std::vector<std::string>& names);

// "'b.bin' holds a second copy of 1 tensor ('w') of 'a.bin'"
std::string duplicates_text(const Duplicates& duplicates);
// "'b.bin' holds 2 tensors ('v', 'w') that the index does not list"
std::string unlisted_text(const std::string& shard, const std::vector<std::string>& tensors);

} // namespace dscheckpoint::interop
