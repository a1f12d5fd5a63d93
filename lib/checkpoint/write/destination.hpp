// Where one rank's shards go.
#pragma once

#include "format/names.hpp"
#include "store/registry.hpp"

namespace dscheckpoint::checkpoint {

struct Destination {
  store::Place directory;
  store::Store& store;
  store::Transaction& transaction;
  const store::Call& call;

  // Rank r numbers its shards r, r + size, r + 2 size and so on.
  [[nodiscard]] std::string shard_name(std::uint64_t index) const {
    return format::shard_name(transaction.id(), index * call.size + call.rank);
  }
  // Whether the shard's number is one that this rank would use. In an incremental save, each rank
  // reuses only such shards of the base.
  [[nodiscard]] bool is_own_number(std::string_view shard_name) const {
    return format::saving_rank(shard_name, call.size) == call.rank;
  }
};

} // namespace dscheckpoint::checkpoint
