// State that a forked child must not take over from its parent.
#pragma once

#include "aio/system.hpp"

#include <atomic>

namespace dscheckpoint::aio {

// This process's one T. The parent's may be locked and holds the parent's connections, so a child
// leaves it untouched. None is destroyed, as a background save may run while the process exits.
template <class T> T& per_process() {
  struct Owned {
    std::uint64_t owner;
    Owned* parents;
    T value = {};
  };
  static std::atomic<Owned*> current{nullptr};
  Owned* seen = current;
  if (seen != nullptr && seen->owner == process_id()) return seen->value;
  auto* fresh = new Owned{process_id(), seen};
  if (current.compare_exchange_strong(seen, fresh)) return fresh->value;
  delete fresh;
  return seen->value;
}

} // namespace dscheckpoint::aio
