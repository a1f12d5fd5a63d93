// The limits that Linux control groups, v1 and v2, put on this process.
#pragma once

#include "aio/local_ranks.hpp"

#include <optional>

namespace dscheckpoint::aio {

// Each is the tightest limit of this process's cgroup and all its visible ancestors, and none if
// there is no limit or it cannot be read. /proc and the mounts are looked for below `root`, which
// is "" for the real ones.

// A limit is divided among the ranks that its cgroup holds.
std::optional<std::uint64_t> cgroup_memory_share(const std::string& root, const LocalRanks& ranks);
// The CPU quota in cores, rounded up.
std::optional<std::uint64_t> cgroup_cores(const std::string& root);

} // namespace dscheckpoint::aio
