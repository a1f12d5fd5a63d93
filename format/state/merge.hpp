// Merging the states that the ranks of a group give into the one that the manifest holds.
#pragma once

#include "format/state/node.hpp"

#include <memory>

namespace dscheckpoint::state {

// The states must be equal, except that an object which is the value of a member called "union"
// takes the members of all ranks. A rank may also give no state.
class StateMerger {
public:
  StateMerger();
  StateMerger(const StateMerger&) = delete;
  StateMerger& operator=(const StateMerger&) = delete;
  ~StateMerger();

  void add(std::uint32_t rank, const std::string& state); // refuses a difference, and names it
  [[nodiscard]] std::string merged() const;

private:
  struct Branch;
  std::string first_;
  std::uint32_t first_rank_ = 0;
  std::unique_ptr<Branch> root_; // null while all states are the same text
};

} // namespace dscheckpoint::state
