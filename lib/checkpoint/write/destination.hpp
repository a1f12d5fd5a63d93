// Where one rank's shards go.
#pragma once

#include "format/names.hpp"
#include "store/store.hpp"

namespace dscheckpoint::checkpoint {

struct Destination {
  aio::Path directory;
  store::Store& store;
  store::Transaction& transaction;
  const store::Call& call;

  // Rank r numbers its shards r, r + size, r + 2 size and so on.
  [[nodiscard]] std::string shard_name(std::uint64_t index) const {
    return format::shard_name(transaction.id(), index * call.size + call.rank);
  }
  // Whether this rank would give a shard that number. A base's other shards are other ranks'.
  [[nodiscard]] bool is_own_number(std::string_view shard_name) const {
    return format::shard_number(shard_name).value_or(0) % call.size == call.rank;
  }
};

} // namespace dscheckpoint::checkpoint
