// Saves a checkpoint again in its own place, with some changes.
#pragma once

#include "checkpoint/derive/derivation.hpp"

namespace dscheckpoint::checkpoint {

struct Rewrite {
  IoOptions io;
  Compression compression = Compression::automatic;
  std::optional<double> parity = std::nullopt; // by default as much as the checkpoint has
  std::optional<RunRecord> run = std::nullopt;
  bool is_same_save = false; // it keeps its time of creation, by which a run knows its copies
  std::function<void(Derivation&)> change;
  aio::Path base = {}; // as in SaveOptions
};

// It is atomic, as any save is. Throws ErrorKind::incomplete if the checkpoint is replaced or
// deleted meanwhile.
SaveResult rewrite(const store::Stored& stored, const Rewrite& how);

} // namespace dscheckpoint::checkpoint
