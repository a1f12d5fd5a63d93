// What a Manager knows of its folder, so that a save need not look at every step again.
#pragma once

#include "checkpoint/run/run_folder.hpp"

namespace dscheckpoint::checkpoint {

class StepCache {
public:
  explicit StepCache(aio::Path root) : folder_(std::move(root)) {}

  // Before `step` is saved. It looks at that step, at those that are new or not complete, and at a
  // fixed number of the others in turn, and clears away their garbage. Returns the run's id.
  std::string update(aio::Context& context, std::uint64_t step, const store::Spared& spared);
  // Whether that update read the sequence number of every step, so that their order is certain.
  [[nodiscard]] bool knows_order() const { return knows_order_; }

  void expire() { ++round_; } // the next refresh() of any step looks at it again
  // Looks at a step unless it has since expire(). Returns whether it looked.
  bool refresh(aio::Context& context, std::uint64_t step);
  void forget(std::uint64_t step) { entries_.erase(step); }

  [[nodiscard]] const Step* find(std::uint64_t step) const;
  [[nodiscard]] std::vector<const Step*> steps() const; // from the oldest save to the latest

private:
  struct Entry {
    std::optional<Step> step; // none for a name that is no step
    std::uint64_t round = 0;  // of the last look; 0 for never
  };

  RunFolder folder_;
  RunFolder::Names names_;
  std::map<std::uint64_t, Entry> entries_;
  std::uint64_t round_ = 0;
  bool knows_order_ = true;
};

} // namespace dscheckpoint::checkpoint
