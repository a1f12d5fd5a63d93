// Small messages between the ranks of a group. Group::gather() and Group::broadcast() are built on
// exchange(), and the Python package calls it directly.
#pragma once

#include "checkpoint/group/coordinator.hpp"

namespace dscheckpoint::checkpoint {

using Combine = std::function<std::string(std::vector<std::string>)>;

// Runs `work` on every rank. Rank 0 then passes the results, in rank order, to `combine`, and every
// rank returns what that returned. If either function throws on any rank, all ranks throw.
std::string exchange(const CallId& call, const Group::Work& work, const Combine& combine,
                     const IoOptions& options);
// The same, inside Coordinator::attend(). Without the two functions it is a barrier.
std::string exchange(Coordinator& coordinator, const CallId& call, const Group::Work& work = {},
                     const Combine& combine = {});

// Joined results may be joined further by appending them to each other.
std::string join_results(const std::vector<std::string>& results);
// Gathers the joined results of the rank's children, and returns them behind its own.
std::string collect_results(Coordinator& coordinator, const std::string& own);
std::vector<std::string> split_results(std::string_view joined);

// Returns whether another rank has joined the call or withdrawn from it. Does not join the call.
bool is_awaited(const CallId& call, const IoOptions& options);

} // namespace dscheckpoint::checkpoint
