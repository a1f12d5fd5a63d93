// A Manager's resume, in a group of any size. Rank 0 proposes one step after another, until all
// ranks have loaded the same one.
#pragma once

#include "checkpoint/group/call_id.hpp"
#include "checkpoint/run/resume.hpp"

namespace dscheckpoint::checkpoint {

struct RestoreWork {
  std::function<CallId()> next_call;
  std::function<void()> prepare; // runs first; the other ranks hear of its failure
  std::function<void(std::uint64_t step, const Reader&)> load;
  // Only rank 0 calls these two.
  std::function<void(const Step&)> on_damage;
  std::function<void(const Step&, const Candidates&)> on_resumed;
};

// Like find_latest(), but a step is accepted only if `load` succeeds on every rank. Only rank 0
// warns.
std::optional<std::uint64_t> restore(const RunFolder& folder, const ManagerOptions& options,
                                     const StepChoice& wanted, const RestoreWork& work);

} // namespace dscheckpoint::checkpoint
