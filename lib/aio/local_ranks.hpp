// How many ranks of a job run on this machine, as its launcher says in the environment.
// The count is the largest that the variables of torchrun, DeepSpeed, MPI and Slurm give. If each
// Slurm task runs torchrun, the two counts are multiplied.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace dscheckpoint::aio {

struct LocalRanks {
  std::uint64_t on_machine = 1;
  std::uint64_t in_task = 1; // in this process's Slurm task, which may be a launcher of its own
};

// `variable` gives the value of an environment variable, or "". A value that makes no sense counts
// as unset.
LocalRanks local_ranks(const std::function<std::string(const char*)>& variable);
LocalRanks local_ranks(); // from this process's environment

} // namespace dscheckpoint::aio
