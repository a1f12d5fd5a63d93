#include "aio/local_ranks.hpp"

#include "aio/system.hpp"
#include "dscheckpoint/limits.hpp"

#include <algorithm>
#include <charconv>
#include <string_view>

namespace dscheckpoint::aio {
namespace {

// The count that `value` starts with, or 0.
std::uint64_t leading_count(std::string_view value) {
  std::uint64_t count = 0;
  const auto parsed = std::from_chars(value.data(), value.data() + value.size(), count);
  return parsed.ec == std::errc() && count <= limits::max_group_size ? count : 0;
}

// Slurm writes "4(x2),3" for four tasks on each of two nodes and three on the third.
std::uint64_t tasks_on_node(std::string_view list, std::uint64_t node) {
  while (true) {
    const std::string_view item = list.substr(0, list.find(','));
    const std::size_t repeat = item.find("(x");
    const std::uint64_t nodes = repeat == item.npos ? 1 : leading_count(item.substr(repeat + 2));
    if (node < nodes || item.size() == list.size()) return leading_count(item);
    node -= nodes;
    list.remove_prefix(item.size() + 1);
  }
}

} // namespace

LocalRanks local_ranks(const std::function<std::string(const char*)>& variable) {
  std::uint64_t launched = 1;
  for (const char* name : {"LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE",
                           "MV2_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"}) {
    launched = std::max(launched, leading_count(variable(name)));
  }
  const auto slurm_tasks = [&](const char* name) {
    return tasks_on_node(variable(name), leading_count(variable("SLURM_NODEID")));
  };
  // The step's count is of tasks that run. The job's are only of what was asked for.
  const std::uint64_t step_tasks = slurm_tasks("SLURM_STEP_TASKS_PER_NODE");
  std::uint64_t tasks = step_tasks;
  for (const char* name : {"SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE"}) {
    if (tasks == 0) tasks = slurm_tasks(name);
  }
  // torchrun starts its ranks anew in each task. Other equal counts describe the same processes.
  if (!variable("TORCHELASTIC_RUN_ID").empty()) {
    return {launched * std::max<std::uint64_t>(1, step_tasks), launched};
  }
  return {std::max(launched, tasks), launched == tasks ? 1 : launched};
}

LocalRanks local_ranks() { return local_ranks(environment); }

} // namespace dscheckpoint::aio
