// A Manager's resume, for a group of any size: all its ranks take the same step.
#pragma once

#include "checkpoint/run/resume.hpp"

namespace dscheckpoint::checkpoint {

struct RestoreWork {
  std::function<void()> prepare; // runs first, where the other ranks would hear of its failure
  std::function<void(std::uint64_t step, const Reader&)> load;
  // These two only on rank 0.
  std::function<void(const Step&)> on_damage;
  std::function<void(const Step&, const Candidates&)> on_resumed;
};

// As find_latest(), but a step counts only if `load` works on every rank. Rank 0 gives the
// warnings.
std::optional<std::uint64_t> restore(const RunFolder& folder, const ManagerOptions& options,
                                     const StepChoice& wanted, const RestoreWork& work);

} // namespace dscheckpoint::checkpoint
